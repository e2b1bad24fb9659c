"""Every setting, with its type, default and meaning. `docs/settings.md` is generated from here."""

from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain, count
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, Self, get_args

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from divalign_cli.corruptions import resolve_names
from divalign_cli.datasets import ReadOptions
from divalign_cli.errors import InputError, format_suggestion
from divalign_cli.metrics import ScoreOptions

# Method names come from the file listing, so that validation does not import torch.
_METHODS_DIRECTORY = Path(__file__).parents[1] / "objectives" / "methods"

Fraction = Annotated[float, Field(ge=0, le=1)]
PositiveInt = Annotated[int, Field(ge=1)]
Effort = Literal["quick", "normal", "high", "max"]
_PerEffort = Annotated[list[PositiveInt], Field(min_length=4, max_length=4)]
_DINOV2_SMALL = "vit_small_patch14_dinov2.lvd142m"
Stride = Literal[4, 8, 16, 32]
FrozenStride = Literal[0, 2, 4, 8, 16, 32]


@contextmanager
def _convert_to_value_error() -> Iterator[None]:
    """Re-raise `InputError` as `ValueError`, which pydantic reports with its other errors."""
    try:
        yield
    except InputError as error:
        raise ValueError(str(error)) from error


class SettingsSection(BaseModel):
    """A group of settings: strictly typed, frozen, and without unknown keys."""

    model_config = ConfigDict(
        extra="forbid", frozen=True, strict=True, allow_inf_nan=False, use_attribute_docstrings=True
    )

    @field_validator("*", mode="before")
    @classmethod
    def _convert_auto_to_none(cls, value: Any, info: ValidationInfo) -> Any:
        """Convert "auto" to None. TOML has no null, so this is how a preset unsets a base value."""
        field = cls.model_fields[info.field_name or ""]
        supports_auto = type(None) in get_args(field.annotation) and field.annotation != str | None
        return None if supports_auto and value == "auto" else value


class DataSettings(SettingsSection):
    """Dataset paths and the options for reading their annotations."""

    train: str | None = None
    """Labelled source images. Setting it discards all inherited `data` settings."""
    more_train: list[str] = []
    """Additional labelled sources, as set by repeating `--train`."""
    val: str | None = None
    """Labelled source images for validation and calibration."""
    test: dict[str, str] = {}
    """Labelled images of other domains, keyed by the domain name shown in tables."""
    unlabelled: list[str] = []
    """Target-domain images for an adaptation method. Their labels, if any, are ignored."""
    benchmark: str | None = None
    """Subdirectory of `$DIVALIGN_DATA` (default `./data`) that relative paths start from."""
    val_fraction: float = Field(0.15, ge=0, lt=1)
    """Fraction of `train` held out if `val` is unset and the source has no validation split."""
    group_by: str | None = None
    """Keeps groups of images in the same split; takes the values of `prepare-data --group-by`."""
    format: str | None = None
    """The annotation format, if automatic detection is ambiguous."""
    skip_bad: bool = False
    """Skip missing and unreadable images instead of raising an error."""
    rename: dict[str, str] = {}
    """Maps old class names to new ones. Classes that map to the same name are merged."""
    drop: list[str] = []
    """Classes to remove."""
    labelled_only: bool = False
    """Skip images without a label file instead of treating them as background."""
    allow_model_labels: bool = False
    """Train on uncorrected labels from `pick` or `predict --labels`. They are never held out."""

    @field_validator("test")
    @classmethod
    def _validate_test_names(cls, test: dict[str, str]) -> dict[str, str]:
        if "val" in test:
            raise ValueError('"val" is the validation set; give this test domain another name.')
        return test

    def get_additional_val_sources(self) -> dict[str, str]:
        """Return the sources in `more_train`, keyed by the name of their validation domain."""
        sources: dict[str, str] = {}
        for path in map(Path, self.more_train):
            name = f"val-{path.parent.name if path.suffix else path.name}"
            candidate_names = chain([name], (f"{name}-{number}" for number in count(2)))
            sources[
                next(
                    candidate
                    for candidate in candidate_names
                    if candidate not in sources | self.test
                )
            ] = str(path)
        return sources

    def to_read_options(self) -> ReadOptions:
        return ReadOptions(
            format=self.format,
            skip_bad=self.skip_bad,
            rename=self.rename,
            drop=self.drop,
            labelled_only=self.labelled_only,
        )


class FcosSettings(SettingsSection):
    """The FCOS head."""

    tower_convs: PositiveInt = 4
    """Convolutions in the class tower and in the box tower."""
    center_radius: float = Field(1.5, gt=0)
    """Centre sampling radius, in strides: locations within it are positives for an object."""
    level_reach: float = Field(8.0, gt=0)
    """Maximum regression distance of a pyramid level, in strides."""
    class_weight: float = Field(1.0, gt=0)
    """Weight of the focal loss relative to the box and centre-ness losses."""


class RcnnSettings(SettingsSection):
    """The proposals and heads of Faster R-CNN and Mask R-CNN."""

    anchor_scales: list[Annotated[float, Field(gt=0)]] = Field([8.0], min_length=1)
    """Anchor sizes on each pyramid level, in strides."""
    train_candidates: PositiveInt = 2000
    """Top-scoring anchors per image and level that enter proposal NMS in training."""
    test_candidates: PositiveInt = 1000
    """Top-scoring anchors per image and level that enter proposal NMS at inference."""
    train_proposals: PositiveInt = 2000
    """Proposals kept per image in training."""
    test_proposals: PositiveInt = 1000
    """Proposals kept per image at inference, for each 100 of `model.max_detections`."""
    regions: int = Field(512, ge=4)
    """Proposals sampled per image to train the box head."""
    pool_size: PositiveInt = 7
    """Side of the box head's RoIAlign output."""
    head: Literal["mlp", "backbone"] = "mlp"
    """The box head: a two-layer MLP, or the backbone's last layers (ResNet stage 5, VGG fc6-7)."""
    head_width: PositiveInt = 1024
    """Hidden width of the MLP box head."""
    mask_pool_size: PositiveInt = 14
    """Side of the mask head's RoIAlign output. Predicted masks have twice this side."""
    mask_convs: PositiveInt = 4
    """Convolutions in the mask head."""


class ModelSettings(SettingsSection):
    """The detector: its backbone, neck and head."""

    detector: Literal["fcos", "retinanet", "task-aligned", "faster-rcnn", "mask-rcnn"] = "fcos"
    """The detector family."""
    backbone: str = "resnet50.tv_in1k"
    """A timm model name, or `auto` to use `budget.backbone`."""
    pretrained: bool = True
    """Load pretrained backbone weights. If false, no freezing or backbone LR factor applies."""
    backbone_weights: str | None = None
    """A local file of backbone weights, for machines that cannot reach the Hugging Face hub."""
    detail_backbone: str = ""
    """A small timm CNN that is trained in parallel to a transformer backbone; "" for none."""
    detail_weights: str | None = None
    """A local file of its weights. With only `backbone_weights` set, it is randomly initialised."""
    context_stride: Annotated[int, Field(ge=0)] | None = None
    """Input pixels between transformer tokens, with a detail backbone. Default: from `budget`."""
    detail_dropout: Fraction = 0.2
    """Fraction of training images for which the detail backbone's features are dropped."""
    context_dropout: Fraction = 0.05
    """Fraction of training images for which the transformer's features are dropped instead."""
    start_from: str | None = None
    """A finished run whose weights initialise the detector, as set by `train --from`."""
    standardise: bool = False
    """Normalise each image by its own mean colour and contrast, not the backbone's constants."""
    frozen_stride: FrozenStride | None = 4
    """Pretrained stages up to this stride are frozen. `auto` is 4, or 0 for `channel-align`."""
    strides: list[Stride] = Field([8, 16, 32], min_length=1)
    """Strides of the neck's feature maps: backbone stages, or resized transformer tokens."""
    taps: list[Annotated[float, Field(gt=0, le=1)]] = Field([1.0], min_length=1)
    """Depths at which a plain vision transformer's tokens are read, as fractions of its blocks."""
    neck: Literal["fpn", "mixer", "none"] = "fpn"
    """`fpn` is a feature pyramid; `mixer` is residual layers with one output, at `strides[0]`."""
    mixer_depth: int = Field(3, ge=0)
    """Number of residual layers in the `mixer` neck."""
    extra_levels: bool = True
    """Add coarser levels: P6 and P7 for dense heads, a pooled one for proposals."""
    channels: int = Field(256, ge=32, multiple_of=32)
    """Width of the neck and of the dense and mask heads."""
    label_smoothing: float = Field(0.0, ge=0, lt=1)
    """Fraction of each one-hot class target that is spread over all classes."""
    class_weighting: Fraction = 0.5
    """The task-aligned head weights each class by `frequency ** -class_weighting`."""
    iou_power: float = Field(2.0, ge=0)
    """Exponent of the IoU in the task-aligned head's label assignment metric."""
    box_weight: float = Field(2.0, gt=0)
    """Weight of the task-aligned head's box loss relative to its class loss."""
    refine_boxes: bool = False
    """Add a stage to the task-aligned head that refines each box from features at its edges."""
    score_floor: Fraction = 0.05
    """Minimum raw score of a detection."""
    nms_iou: Fraction = 0.5
    """IoU threshold of per-class non-maximum suppression."""
    max_detections: PositiveInt | None = None
    """Maximum per image for AP and weak candidates; detections above the thresholds are exempt.
    Default: 100, or twice the largest object count of a training image."""
    fcos: FcosSettings = FcosSettings()
    rcnn: RcnnSettings = RcnnSettings()

    @field_validator("strides")
    @classmethod
    def _validate_strides(cls, strides: list[Stride]) -> list[Stride]:
        if strides != [strides[0] << level for level in range(len(strides))]:
            raise ValueError("each stride must be twice the one before, as in [8, 16, 32].")
        return strides

    @model_validator(mode="after")
    def _validate_neck(self) -> Self:
        if self.neck == "none" and len(self.strides) > 1:
            raise ValueError('neck = "none" takes one stride, as in strides = [16].')
        if self.has_backbone_box_head and self.neck != "none":
            raise ValueError('rcnn.head = "backbone" needs neck = "none".')
        return self

    @property
    def is_two_stage(self) -> bool:
        return self.detector.endswith("rcnn")

    @property
    def has_backbone_box_head(self) -> bool:
        return self.is_two_stage and self.rcnn.head == "backbone"

    @property
    def has_pretrained_detail(self) -> bool:
        """Whether the detail backbone is pretrained. Local `backbone_weights` disable downloads."""
        return self.pretrained and bool(self.detail_weights or not self.backbone_weights)

    @property
    def has_masks(self) -> bool:
        return self.detector == "mask-rcnn"


class InputSettings(SettingsSection):
    """The input resolution and geometric augmentation."""

    short_side: Annotated[int, Field(ge=16, le=8192)] | None = None
    """Images are resized to this short side, in pixels. Default: from the objects and device."""
    max_aspect: Annotated[float, Field(ge=1)] | None = 2.0
    """Limits the resized long side to `max_aspect * short_side`."""
    source_side: Annotated[int, Field(ge=0)] | None = None
    """Short side of a large training image before resizing, in pixels. Default: from the data."""
    scale: Literal["auto", "fit"] = "fit"
    """The default of `--scale`: `fit` resizes to the training size, and `auto` searches."""
    crop: Annotated[int, Field(ge=0, le=8192)] | None = 0
    """Side of the square training crops, in pixels; 0 trains on whole images."""
    crops_per_image: PositiveInt | None = None
    """Crops taken from each decoded image in a step. Default: 1, or more if decoding is slow."""
    flip: bool | None = True
    """Mirror half of the training images. `auto` is true unless mirroring confuses two classes."""
    vertical_flip: bool | None = False
    """Flip half of the training images vertically. `auto` is true if they have no upright."""
    quarter_turns: bool | None = False
    """Rotate by a random multiple of 90 degrees. `auto` is true if the images have no upright."""
    zoom: float = Field(1.0, ge=1, le=4)
    """Maximum factor by which training images are randomly scaled up or down, at a fixed size."""
    zoom_out: float = Field(1.0, ge=1, le=4)
    """Additional factor that extends the range of `zoom` for downscaling only."""
    mosaic: Fraction = 0.0
    """Fraction of the crops that are cut from a 2x2 mosaic of reduced images."""
    rotation: Fraction = 0.0
    """Fraction that are instead cut from an image rotated by up to 15 degrees."""
    value_range: list[float] | None = None
    """`[black, white]` of images over 8 bits; `[]` scales per image. Default: from the data."""

    @field_validator("value_range")
    @classmethod
    def _validate_value_range(cls, bounds: list[float] | None) -> list[float] | None:
        if bounds and (len(bounds) != 2 or bounds[0] >= bounds[1]):
            raise ValueError("expected [black, white] with black < white, as in [0, 4095].")
        return bounds


class ViewSettings(SettingsSection):
    """Photometric augmentation and the corrupted views of training images."""

    kind: Literal["corruption", "np"] = "corruption"
    """The second view: corrupted pixels, or Normalization Perturbation of early features."""
    corruptions: list[str] | None = Field(["pool"], min_length=1)
    """Corruption names or groups; `pool` is DivAlign's 16. `auto` omits those that hide a class."""
    severities: list[Literal[1, 2, 3, 4, 5]] = Field([1, 2, 3, 4, 5], min_length=1)
    """Corruption severities to sample from."""
    max_scale: float | None = Field(None, ge=1)
    """Images over this multiple of the input size are first downscaled to it. Default: no limit."""
    mix: Fraction = 0.0
    """Fraction of source images that are corrupted, for single-view methods."""
    colour_jitter: Fraction | None = 0.0
    """Fraction of images with random hue, saturation, brightness and contrast. `auto`: 0.5 or 0."""
    keep_hue: bool | None = False
    """Colour jitter preserves hue. `auto` is true if classes differ by hue and jitter is `auto`."""
    invert: Fraction | None = 0.0
    """Fraction of images whose colours are inverted. `auto` is 0.2, or 0 if it confuses classes."""
    soften: Fraction = 0.0
    """Fraction of images that are reduced to about half their resolution."""
    target_colours: Fraction | None = 0.0
    """Fraction of source images recoloured like an unlabelled image. `auto` is 0.4 or 0."""
    bank: Annotated[int, Field(ge=0)] | None = None
    """Cached views per image, whose frozen features are reused; 0 samples a new view each time."""
    target_bank: Annotated[int, Field(ge=0)] | None = None
    """Cached views per unlabelled image."""

    @field_validator("corruptions")
    @classmethod
    def _validate_corruption_names(cls, corruptions: list[str] | None) -> list[str] | None:
        with _convert_to_value_error():
            resolve_names(corruptions or ())
        return corruptions


class AlignSettings(SettingsSection):
    """DivAlign's alignment losses."""

    kl_weight: float = Field(1.0, ge=0)
    """Weight of the class term; the paper's alpha."""
    box_weight: float = Field(1.0, ge=0)
    """Weight of the box term; the paper's beta."""
    form: Literal["code", "text"] = "code"
    """The terms as in the authors' code, or as in the paper's text."""
    stop_gradient: bool = False
    """Detach the clean view, so that only the corrupted view receives alignment gradients."""
    ramp: Fraction = 0.0
    """Fraction of the steps over which both weights ramp up from 0."""


class AdaptSettings(SettingsSection):
    """Channel-wise Alignment's losses."""

    sca_weight: float = Field(1.0, ge=0)
    """Weight of self channel-wise alignment (SCA); 0 disables it."""
    sca_classifier: Literal["solved", "learnt"] | None = None
    """SCA's domain classifier: solved per batch, or trained jointly. Default: `solved`."""
    sca_strides: list[PositiveInt] | None = Field(None, min_length=1)
    """Strides that SCA aligns. Default: trainable stages, for `solved` only strides 4 to 16."""
    cca_weight: float = Field(1.0, ge=0)
    """Weight of cross channel-wise alignment (CCA), on the last stage of `sca_strides`."""
    cca_decay: float = Field(2.0, ge=0)
    """Rate at which a channel pair's weight decays with their distance; 0 disables the decay."""
    rdc_weight: float = Field(1.0, ge=0)
    """Weight of the domain classifier on the maps that feed the RPN or the dense head."""
    reversal: float = Field(1.0, ge=0)
    """Gradient reversal coefficient; with 0 the domain classifiers do not affect the detector."""
    ramp: Fraction = 0.0
    """Fraction of the steps over which `reversal` and `cca_weight` ramp up from 0."""


class SelfTrainSettings(SettingsSection):
    """Self-training on pseudo-labels."""

    teacher: str | None = None
    """A finished run that predicts pseudo-labels once, at step 0, as set by `distill`."""
    start: float = Field(0.55, gt=0, lt=1)
    """Without `teacher`, the fraction of steps after which the EMA model predicts pseudo-labels."""
    rounds: PositiveInt = 2
    """Number of times that pseudo-labels are predicted, from `start` on."""
    most_images: PositiveInt = 2000
    """Maximum images used from each unlabelled set, since each round labels all of them."""
    label_from: Fraction = 0.6
    """Minimum calibrated score of a pseudo-label."""
    ignore_from: Fraction = 0.2
    """Detections between this score and `label_from` become ignored regions; 1 ignores none."""
    weight: float = Field(1.0, ge=0)
    """Weight of the target-domain losses relative to the source-domain losses."""
    hide: float = Field(0.25, ge=0, lt=1)
    """Fraction of locations in a target image's features that are masked for the student."""


class TrainSettings(SettingsSection):
    """The optimiser, the learning rate schedule, sampling and resource limits."""

    steps: PositiveInt | None = None
    """Optimiser steps. Warm-up and `drops` scale with it. Default: from the data and device."""
    batch_size: PositiveInt | None = 16
    """Images per step across all processes, not counting second views."""
    micro_batch: PositiveInt | None = None
    """Images per forward pass, with gradient accumulation. Default: estimated from memory."""
    optimizer: Literal["sgd", "adamw", "muon"] = "sgd"
    """SGD has momentum 0.9. `muon` uses Muon for hidden layers and AdamW for other parameters."""
    lr: float = Field(0.01, gt=0)
    """Peak learning rate."""
    lr_factor: Annotated[float, Field(gt=0)] | None = None
    """Multiplier of all learning rates. Default: 1, or 0.25 for short fine-tuning with replay."""
    backbone_lr_factor: float = Field(1.0, gt=0)
    """Learning rate multiplier for a pretrained backbone."""
    detail_lr_factor: float = Field(0.25, gt=0)
    """Learning rate multiplier for a pretrained detail backbone."""
    bias_lr_factor: float = Field(1.0, gt=0)
    """Learning rate multiplier for biases."""
    weight_decay: float = Field(1e-4, ge=0)
    """Applied to weights, not to biases or normalisation."""
    warmup: Fraction = 0.03
    """Fraction of the steps used for linear learning rate warm-up."""
    warmup_from: Fraction = 0.0
    """Initial learning rate of the warm-up, as a fraction of the peak."""
    schedule: Literal["cosine", "trapezoid", "drops"] = "cosine"
    """Cosine decay to 0, linear decay to 0 from 40% of the steps, or 0.1x at each of `drops`."""
    drops: list[Fraction] = [2 / 3, 8 / 9]
    """Fractions of the steps at which the `drops` schedule multiplies the learning rate by 0.1."""
    clip_norm: float = Field(0.0, ge=0)
    """Maximum gradient norm; 0 disables clipping."""
    average: Fraction = 0.0
    """Save an exponential moving average (EMA) of the weights over this fraction of the steps."""
    balance: Fraction = 0.0
    """Each image is sampled with weight `rarest_class_frequency ** -balance`."""
    source_balance: Fraction = 0.5
    """Image sampling weight is `source_size ** -source_balance`; 1 is uniform over sources."""
    new_share: float = Field(0.5, ge=0, lt=1)
    """Minimum fraction of samples that are new images, when fine-tuning on several sources."""
    precision: Literal["auto", "bf16", "fp16", "fp32"] = "auto"
    """Autocast type; `auto` is bf16, else fp16, if the hardware supports it. Boxes stay fp32."""
    workers: Annotated[int, Field(ge=0)] | None = None
    """Data loader processes; 0 loads in the main process. Default: from the device and cores."""
    image_cache_gb: float = Field(1.0, ge=0)
    """Memory for decoded images, in GB, divided among the loader processes."""
    feature_cache_gb: float = Field(20.0, ge=0)
    """Disk space for frozen features in `$DIVALIGN_CACHE`, in GB; at most half the free space."""
    val_every: int = Field(2000, ge=0)
    """Steps between evaluations on `val`; 0 evaluates only at the end."""
    checkpoint_every: int = Field(500, ge=0)
    """Steps between the checkpoints that `--resume` continues from; 0 writes none."""


class BudgetSettings(SettingsSection):
    """Limits for the automatic settings. Each list has one value per level of `effort`."""

    backbone: Annotated[list[str], Field(min_length=4, max_length=4)] = [_DINOV2_SMALL] * 4
    """The backbone, if `model.backbone` is `auto`."""
    object_side: _PerEffort = [28, 28, 28, 48]
    """Target size, in pixels after resizing, of the 20th percentile of the objects."""
    tokens: _PerEffort = [300, 300, 300, 2_500]
    """Transformer tokens per image. Without crops, an image has at most 256 pixels per token."""
    bank_tokens: _PerEffort = [200_000, 781_250, 1_600_000, 3_200_000]
    """Total tokens of all cached views (`views.bank`). Unlabelled images get a fifth as many."""
    step_pixels: _PerEffort = [300_000] * 4
    """Input pixels per step, if `train.batch_size` is `auto`."""
    epochs: _PerEffort = [2, 7, 20, 40]
    """Passes over the training set."""
    least_steps: _PerEffort = [300, 800, 2_000, 2_000]
    """Minimum automatic `train.steps`."""
    most_steps: _PerEffort = [2_500, 10_000, 25_000, 40_000]
    """Maximum automatic `train.steps`."""
    self_train_factor: float = Field(1.5, gt=0)
    """Multiplier of the automatic `train.steps` for self-training."""
    least_short_side: PositiveInt = 192
    """Minimum automatic `input.short_side`."""
    most_megapixels: float = Field(16.0, gt=0)
    """Maximum size of a resized image, in megapixels, when training on crops."""
    most_versions: PositiveInt = 6
    """Maximum automatic number of cached views per image."""

    def get_effort_budget(self, effort: str) -> EffortBudget:
        level = get_args(Effort).index(effort)
        return EffortBudget(*(getattr(self, name)[level] for name in EffortBudget._fields))


class EffortBudget(NamedTuple):
    """The values of the `BudgetSettings` lists at one level of `effort`."""

    backbone: str
    object_side: int
    tokens: int
    bank_tokens: int
    step_pixels: int
    epochs: int
    least_steps: int
    most_steps: int


class EvalSettings(SettingsSection):
    """Evaluation and calibration of a run."""

    metrics: list[str] = Field(list(ScoreOptions.metrics), min_length=1)
    """Metrics that `train` and `eval` report."""
    iou: float = ScoreOptions.iou
    """IoU threshold at which a detection is a true positive."""
    threshold: float = ScoreOptions.threshold
    """Minimum score for calibration errors and LRP; the score threshold of a run without `val`."""
    calibrator: Literal["none", "auto", "temperature", "platt", "isotonic"] = "none"
    """Fitted on `val` when training ends; `auto` is isotonic from 200 objects, else Platt."""

    @model_validator(mode="after")
    def _validate_score_options(self) -> Self:
        with _convert_to_value_error():
            self.to_score_options()
        return self

    def to_score_options(self) -> ScoreOptions:
        return ScoreOptions(metrics=tuple(self.metrics), iou=self.iou, threshold=self.threshold)


class Settings(SettingsSection):
    """All training settings. Values of None or `auto` are resolved when training starts."""

    description: str = ""
    """One line shown by `divalign presets`."""
    method: str = "divalign"
    """As `--method`. `auto` is `self-train` with unlabelled images, else `source-only`."""
    effort: Effort | None = None
    """The level of `budget` to use. Default: `normal`, or `max` on a CUDA GPU."""
    seed: int = Field(0, ge=0, lt=2**32)
    """Random seed for initial weights, data order and corruptions."""
    data: DataSettings = DataSettings()
    model: ModelSettings = ModelSettings()
    input: InputSettings = InputSettings()
    views: ViewSettings = ViewSettings()
    align: AlignSettings = AlignSettings()
    adapt: AdaptSettings = AdaptSettings()
    self_train: SelfTrainSettings = SelfTrainSettings()
    train: TrainSettings = TrainSettings()
    budget: BudgetSettings = BudgetSettings()
    eval: EvalSettings = EvalSettings()
    custom: dict[str, bool | int | float | str] = {}
    """Arbitrary values for a custom method."""

    @property
    def resolved_method(self) -> str:
        """`method`, with `auto` resolved from the presence of unlabelled images or a teacher."""
        auto_method = (
            "self-train" if self.data.unlabelled or self.self_train.teacher else "source-only"
        )
        return auto_method if self.method == "auto" else self.method

    @field_validator("method")
    @classmethod
    def _validate_method(cls, method: str, info: ValidationInfo) -> str:
        method_names = sorted(
            path.stem.replace("_", "-") for path in _METHODS_DIRECTORY.glob("[!_]*.py")
        )
        allow_unknown = (info.context or {}).get("allow_unknown_method")
        if method not in (*method_names, "auto") and not allow_unknown:
            raise ValueError(
                f'there is no method "{method}". {format_suggestion(method, method_names)}'
            )
        return method

    @model_validator(mode="after")
    def _validate_mask_metrics(self) -> Self:
        if self.eval.to_score_options().needs_masks and not self.model.has_masks:
            raise ValueError('eval.metrics: mask metrics need model.detector = "mask-rcnn".')
        return self
