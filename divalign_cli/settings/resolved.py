"""Settings classes in which every automatic value has been resolved."""

from typing import Annotated, Literal

from pydantic import Field, field_validator

from divalign_cli.settings.schema import (
    AdaptSettings,
    Effort,
    Fraction,
    FrozenStride,
    InputSettings,
    ModelSettings,
    PositiveInt,
    Settings,
    TrainSettings,
    ViewSettings,
)

_NonNegativeInt = Annotated[int, Field(ge=0)]


class ResolvedModelSettings(ModelSettings):
    """`ModelSettings` without automatic values."""

    frozen_stride: FrozenStride = 4
    max_detections: PositiveInt
    context_stride: _NonNegativeInt


class ResolvedInputSettings(InputSettings):
    """`InputSettings` without automatic values. By default, whole images are only resized."""

    short_side: PositiveInt
    max_aspect: float = Field(2.0, ge=1)
    source_side: _NonNegativeInt = 0  # 0 means unknown
    crop: _NonNegativeInt = 0
    crops_per_image: PositiveInt = 1
    flip: bool = True
    vertical_flip: bool = False
    quarter_turns: bool = False
    value_range: list[float] = Field([])


class ResolvedViewSettings(ViewSettings):
    """`ViewSettings` without automatic values."""

    corruptions: list[str] = Field(["pool"], min_length=1)
    colour_jitter: Fraction = 0.0
    keep_hue: bool = False
    invert: Fraction = 0.0
    target_colours: Fraction = 0.0
    bank: _NonNegativeInt
    target_bank: _NonNegativeInt


class ResolvedAdaptSettings(AdaptSettings):
    """`AdaptSettings` without automatic values."""

    sca_classifier: Literal["solved", "learnt"]


class ResolvedTrainSettings(TrainSettings):
    """`TrainSettings` without automatic values."""

    steps: PositiveInt
    batch_size: PositiveInt
    micro_batch: PositiveInt
    lr_factor: float = Field(gt=0)
    precision: Literal["bf16", "fp16", "fp32"]
    workers: _NonNegativeInt


class ResolvedSettings(Settings):
    """The settings that a run is trained with and saves; built by `plan.resolve_settings`."""

    effort: Effort
    model: ResolvedModelSettings
    input: ResolvedInputSettings
    views: ResolvedViewSettings
    adapt: ResolvedAdaptSettings
    train: ResolvedTrainSettings

    @field_validator("method")
    @classmethod
    def _reject_auto_method(cls, method: str) -> str:
        if method == "auto":
            raise ValueError(
                '"auto" is not valid in a run. Set the method that it was trained with.'
            )
        return method
