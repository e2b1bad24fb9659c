"""The HTML page of an audit: its verdict, and the most out-of-distribution and typical images."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import PIL.Image

from divalign_cli.datasets import read_image
from divalign_cli.engine.analysis.audit_result import AuditResult
from divalign_cli.engine.analysis.ood_scoring import IN_DISTRIBUTION_THRESHOLD
from divalign_cli.engine.inference.input_files import InputFile
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.metrics.arrays import FloatArray
from divalign_cli.reports.audit import format_audit_statistics
from divalign_cli.reports.drawing import draw_boxes
from divalign_cli.reports.page.templating import encode_jpeg_data_url, render_template
from divalign_cli.settings import ResolvedInputSettings
from divalign_cli.structures import Detections

_IMAGES_PER_COLUMN = 6
_THUMBNAIL_LONG_SIDE = 480


class AuditedImage(NamedTuple):
    """One image sampled by an audit, with its detections before post-processing."""

    source: InputFile
    size_hw: tuple[int, ...]
    detections: Detections


class _Thumbnail(NamedTuple):
    url: str
    file_name: str
    distance: float
    detection_count: int


def render_audit_html(
    audit: AuditResult,
    audited_images: Sequence[AuditedImage],
    distances: FloatArray,
    postprocessor: PostProcessor,
    input_settings: ResolvedInputSettings,
) -> str:
    def build_thumbnail(index: int) -> _Thumbnail:
        source = audited_images[index].source
        detections = postprocessor(audited_images[index].detections)
        image = PIL.Image.fromarray(read_image(source.path, input_settings.value_range))
        scale = _THUMBNAIL_LONG_SIDE / max(image.size)
        resized_image = image.resize([max(round(scale * side), 1) for side in image.size])
        boxes_xyxy, classes = detections.boxes_xyxy * scale, postprocessor.classes
        annotated_image = draw_boxes(
            np.asarray(resized_image), boxes_xyxy, detections.labels, classes, detections.scores
        )
        url = encode_jpeg_data_url(PIL.Image.fromarray(annotated_image))
        return _Thumbnail(url, source.file_name, distances[index], len(detections.scores))

    farthest_first = np.argsort(-distances, kind="stable")
    outlier_indices, remaining_indices = np.split(
        farthest_first, [min(_IMAGES_PER_COLUMN, (len(farthest_first) + 1) // 2)]
    )
    typical_indices = sorted(
        remaining_indices, key=lambda index: abs(distances[index] - audit.distance)
    )[:_IMAGES_PER_COLUMN]
    columns = {"Least familiar": list(outlier_indices), "Typical of these images": typical_indices}
    return render_template(
        "audit.html",
        audit=audit,
        statistics=format_audit_statistics(audit),
        distance_threshold=IN_DISTRIBUTION_THRESHOLD,
        columns={
            title: list(map(build_thumbnail, indices))
            for title, indices in columns.items()
            if indices
        },
    )
