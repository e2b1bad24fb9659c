"""The metric names and the options of the evaluation protocol."""

from dataclasses import dataclass

from divalign_cli.errors import InputError, validate_names

MASK_METRICS = ("mask-map50", "mask-map", "mask-coco")
AP_METRICS = ("map50", "map", "voc07", "voc12", *MASK_METRICS[:2])
METRICS = (*AP_METRICS, "coco", "mask-coco", "d-ece", "laece0", "laace0", "lrp")
CALIBRATION_METRICS = ("d-ece", "laece0", "laace0")
BOX_FEATURES = ("cx", "cy", "w", "h")
MAX_BIN_COUNT = 1000


@dataclass(frozen=True)
class ScoreOptions:
    """The metrics to compute and their protocol. An invalid value raises `InputError`."""

    metrics: tuple[str, ...] = ("map50", "d-ece")
    iou: float = 0.5  # the minimum IoU of a match; not used by `map`, `coco`, `laece0` or `laace0`
    threshold: float = 0.3  # the minimum score of a detection in the calibration errors and LRP
    bins: int | None = None  # None selects each metric's default bin count
    max_detections: int | None = None  # per image and class; None is 100, more for dense data
    box_features: tuple[str, ...] = ()  # D-ECE's binned axes in addition to the score
    min_bin_count: int = 1  # a D-ECE bin with fewer detections adds no error

    def __post_init__(self) -> None:
        object.__setattr__(self, "metrics", validate_names("metric", self.metrics, METRICS))
        features = validate_names("box feature", self.box_features, BOX_FEATURES)
        object.__setattr__(self, "box_features", features)
        if not self.metrics:
            raise InputError(f"Name at least one metric. Choose from: {', '.join(METRICS)}.")
        if not 0 <= self.iou < 1:
            raise InputError(f"The IoU must be from 0 to below 1, such as 0.5, not {self.iou}.")
        if self.iou == 0 and {"voc07", "voc12", "mask-map50"} & set(self.metrics):
            raise InputError("voc07, voc12 and mask-map50 need an IoU above 0, such as 0.5.")
        if not 0 <= self.threshold <= 1:
            raise InputError(
                f"The score threshold must be from 0 to 1, such as 0.3, not {self.threshold}."
            )
        if self.bins is not None and not 1 <= self.bins <= MAX_BIN_COUNT:
            raise InputError(
                f"The number of bins must be from 1 to {MAX_BIN_COUNT}, not {self.bins}."
            )
        if self.max_detections is not None and self.max_detections < 1:
            raise InputError(
                "The maximum number of detections per image and class must be at least 1, "
                f"not {self.max_detections}."
            )
        if self.min_bin_count < 1:
            raise InputError(
                "The minimum number of detections per bin must be at least 1, "
                f"not {self.min_bin_count}."
            )

    @property
    def needs_masks(self) -> bool:
        return bool(set(self.metrics) & set(MASK_METRICS))

    @property
    def ap_metrics(self) -> tuple[str, ...]:
        """The AP metrics among `metrics`, or `map50` if there are none."""
        return tuple(name for name in self.metrics if name in AP_METRICS) or ("map50",)

    @property
    def d_ece_bin_count(self) -> int:
        """Bins per axis: fewer with more box features, as in netcal's examples.

        Each box feature multiplies the total number of bins.
        """
        return self.bins or (10, 8, 8, 5, 5)[len(self.box_features)]

    @property
    def laece_bin_count(self) -> int:
        return self.bins or 25
