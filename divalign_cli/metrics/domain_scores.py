"""The metrics of one detector on one dataset."""

from dataclasses import dataclass, field
from functools import cached_property
from statistics import fmean
from typing import Any

import numpy as np

from divalign_cli.metrics.arrays import FloatArray
from divalign_cli.metrics.operating_point import OperatingPointMetrics
from divalign_cli.metrics.options import AP_METRICS, ScoreOptions

ConfidenceInterval = tuple[float, float]
BootstrapSamples = dict[tuple[str, str | None], FloatArray]
"""The value on each resample, keyed by (metric, class name). The name None means all classes."""

MIN_DEFINED_FRACTION = 0.9  # of the resamples; a class in fewer than 3 images falls below this
MIN_OBJECTS_PER_CLASS = 10  # with fewer, one object changes a class's recall by over 10 points


def compute_confidence_interval(
    value: float | None, bootstrap_samples: FloatArray, lower_bound: float = 0
) -> ConfidenceInterval | None:
    """Return the central 95% of `bootstrap_samples`, shifted so that their median equals `value`.

    Resampling biases binned errors and interpolated precision upwards, sometimes by more than the
    interval's width; the shift removes that bias. The interval is clipped to [`lower_bound`, 1].
    """
    defined_samples = bootstrap_samples[~np.isnan(bootstrap_samples)]
    if value is None or len(defined_samples) < MIN_DEFINED_FRACTION * len(bootstrap_samples):
        return None
    low, median, high = np.quantile(defined_samples, [0.025, 0.5, 0.975]).tolist()
    return max(value + (low - median), float(lower_bound)), min(value + (high - median), 1.0)


@dataclass(frozen=True)
class ConfusionCounts:
    """Detection, true positive and object counts at the score threshold, by COCO's matching."""

    detections: int  # the N of D-ECE
    true_positive_count: int
    object_count: int

    @property
    def found(self) -> float | None:
        """The recall of these detections, or None if there are no objects."""
        return self.true_positive_count / self.object_count if self.object_count else None

    def to_json(self) -> dict[str, Any]:
        return {"detections": self.detections, "objects": self.object_count, "found": self.found}


@dataclass(frozen=True)
class DomainScores:
    """One detector's metrics on one dataset, as fractions, with None where undefined."""

    values: dict[str, float | None]  # by metric
    per_class: dict[str, dict[str, float | None]]  # by class, then by metric
    tally: ConfusionCounts
    per_class_counts: dict[str, ConfusionCounts]
    options: ScoreOptions
    calibrator: str | None = None  # the calibration method; None for raw scores
    cross_validated: bool = False
    coco: dict[str, float | None] | None = None  # COCO's 12 statistics, for metric `coco`
    mask_coco: dict[str, float | None] | None = None  # the same for metric `mask-coco`
    lrp_parts: dict[str, float | None] | None = None  # LRP's components, for metric `lrp`
    bootstrap_samples: BootstrapSamples = field(default_factory=dict, repr=False, compare=False)
    deployed: OperatingPointMetrics | None = None  # scored on the output of `predict`

    @cached_property
    def thin_classes(self) -> dict[str, int]:
        """The object count of each class that has some, but fewer than `MIN_OBJECTS_PER_CLASS`."""
        object_counts = {
            name: counts.object_count for name, counts in self.per_class_counts.items()
        }
        return {
            name: count
            for name, count in object_counts.items()
            if 0 < count < MIN_OBJECTS_PER_CLASS
        }

    @property
    def unscored_classes(self) -> list[str]:
        """The classes without objects, which have no AP and do not count in the mean."""
        return [name for name, counts in self.per_class_counts.items() if not counts.object_count]

    @property
    def without_thin_classes(self) -> dict[str, float | None]:
        """Each AP metric, averaged over the classes that are not in `thin_classes`."""
        frequent_class_rows = [
            row for name, row in self.per_class.items() if name not in self.thin_classes
        ]
        means = {}
        for metric in filter(AP_METRICS.__contains__, self.values):
            defined_values = [
                value for row in frequent_class_rows if (value := row[metric]) is not None
            ]
            means[metric] = fmean(defined_values) if defined_values else None
        return means

    def get_value(self, metric: str, class_name: str | None = None) -> float | None:
        """Return `metric` over all classes, or for `class_name` if that is given."""
        values = self.values if class_name is None else self.per_class.get(class_name, {})
        return values.get(metric)

    def compute_interval(
        self, metric: str, class_name: str | None = None
    ) -> ConfidenceInterval | None:
        """Return the 95% bootstrap confidence interval of `metric`, or None without resamples."""
        if (metric, class_name) not in self.bootstrap_samples:
            return None
        return compute_confidence_interval(
            self.get_value(metric, class_name), self.bootstrap_samples[metric, class_name]
        )

    def to_intervals_json(self) -> dict[str, Any]:
        def serialize_intervals(class_name: str | None) -> dict[str, Any]:
            intervals = {
                metric: self.compute_interval(metric, class_name) for metric in self.values
            }
            return {metric: bounds and list(bounds) for metric, bounds in intervals.items()}

        return serialize_intervals(None) | {
            "per_class": {
                class_name: serialize_intervals(class_name) for class_name in self.per_class
            }
        }

    def to_json(self) -> dict[str, Any]:
        details = {"coco": self.coco, "mask-coco": self.mask_coco, "lrp_parts": self.lrp_parts}
        per_class: dict[str, dict[str, Any]] = {
            name: values | self.per_class_counts[name].to_json()
            for name, values in self.per_class.items()
        }
        for name, counts in self.deployed.per_class.items() if self.deployed else ():
            per_class[name]["deployed"] = counts.to_json()
        return {
            **self.values,
            "iou": self.options.iou,
            "threshold": self.options.threshold,
            **self.tally.to_json(),
            "deployed": self.deployed and self.deployed.overall.to_json(),
            "thin_classes": list(self.thin_classes),
            "without_thin_classes": self.without_thin_classes,
            "unscored_classes": self.unscored_classes,
            "calibrator": self.calibrator,
            "cross_validated": self.cross_validated,
            **{name: detail for name, detail in details.items() if detail},
            "per_class": per_class,
        }
