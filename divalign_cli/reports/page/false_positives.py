"""Image crops around false positives, for the HTML report."""

from dataclasses import dataclass

import numpy as np
import PIL.Image

from divalign_cli.calibration import Calibrator
from divalign_cli.datasets import Dataset, read_image
from divalign_cli.errors import InputError
from divalign_cli.metrics.error_analysis import FalsePositive
from divalign_cli.reports.page.templating import encode_jpeg_data_url

_THUMBNAIL_PIXELS = 240
_CONTEXT_FACTOR = 1.8  # crop side as a multiple of the boxes' extent
_MIN_CROP_PIXELS = 64  # a smaller crop would be blurred by upscaling


@dataclass(frozen=True)
class FalsePositiveCrop:
    """A square image crop around one false positive, with its caption and error type."""

    jpeg_url: str | None  # None if the image is missing; evaluating a results file needs no images
    view_xywh: tuple[int, int, int, int]
    boxes_xyxy: dict[str, list[float]]  # by CSS class, in pixels of the image
    caption: str
    cause: str
    file_name: str


def crop_false_positive(
    false_positive: FalsePositive,
    ground_truth: Dataset,
    calibrator: Calibrator | None,
    value_range: list[float],
) -> FalsePositiveCrop:
    score = calibrator(np.array([false_positive.score]))[0] if calibrator else false_positive.score
    caption = f"{ground_truth.classes[false_positive.label]} {score:.2f}"
    cause = false_positive.error_type.capitalize()
    boxes_by_css_class = {"detection": false_positive.box_xyxy}
    if (row := false_positive.ground_truth_row) is not None:
        boxes_by_css_class = {"ground-truth": ground_truth.boxes_xyxy[row]} | boxes_by_css_class
        cause += (
            f": IoU {false_positive.iou:.2f} with {ground_truth.classes[ground_truth.labels[row]]}"
        )
    file_name = str(ground_truth.file_names[false_positive.image_index])
    try:
        image = PIL.Image.fromarray(
            read_image(ground_truth.get_image_path(false_positive.image_index), value_range)
        )
    except InputError:
        return FalsePositiveCrop(None, (0, 0, 0, 0), {}, caption, cause, file_name)
    left, top, side = _compute_crop_window(np.stack(list(boxes_by_css_class.values())), image.size)
    crop = image.crop((left, top, left + side, top + side))
    return FalsePositiveCrop(
        encode_jpeg_data_url(
            crop.resize((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS), PIL.Image.Resampling.LANCZOS)
        ),
        (left, top, side, side),
        {css_class: box.round(1).tolist() for css_class, box in boxes_by_css_class.items()},
        caption,
        cause,
        file_name,
    )


def _compute_crop_window(boxes_xyxy: np.ndarray, size_wh: tuple[int, int]) -> tuple[int, int, int]:
    """Return (left, top, side) of a square around `boxes_xyxy`, inside the image if it fits."""
    top_left, bottom_right = boxes_xyxy[:, :2].min(axis=0), boxes_xyxy[:, 2:].max(axis=0)
    extent = (bottom_right - top_left).max()
    side = int(np.ceil(max(extent, min(max(_CONTEXT_FACTOR * extent, _MIN_CROP_PIXELS), *size_wh))))
    max_offset = np.subtract(size_wh, side)
    corner = np.where(
        max_offset < 0, max_offset / 2, np.clip((top_left + bottom_right - side) / 2, 0, max_offset)
    )
    return int(corner[0]), int(corner[1]), side
