"""Export of images with a run's detections as pre-labels, for correction in a labelling tool."""

import re
import shutil
import unicodedata
from collections import Counter
from collections.abc import Callable
from pathlib import Path, PurePath

import numpy as np
import PIL.Image

from divalign_cli.datasets import Dataset
from divalign_cli.datasets.dataset import compute_box_areas, compute_offsets, to_string_array
from divalign_cli.datasets.formats.yolo_config import is_non_label_text_file
from divalign_cli.datasets.generated import write_label_manifest
from divalign_cli.datasets.masks import pack_masks
from divalign_cli.datasets.model_labels import record_model_labels
from divalign_cli.datasets.names import normalize_name
from divalign_cli.datasets.writers.label_formats import LabelFormat, PredictedLabels
from divalign_cli.media.images import get_compatible_suffix
from divalign_cli.runs import Run
from divalign_cli.runtime.output_journal import OutputJournal
from divalign_cli.structures import Detections, Image

LABELS_DIRECTORY_NAME = "labels"
_MAX_STEM_BYTES = 200
_JPEG_QUALITY = 95
_MAX_JPEG_SIDE = 65500


class LabelExporter:
    """Collects images and detections with `add_image`; `write_labels` then writes the labels.

    All images go into one directory under unique, sanitized file names, since labelling tools match
    them by name.
    """

    def __init__(
        self, output_directory: Path, label_format: LabelFormat, run: Run, journal: OutputJournal
    ) -> None:
        """`journal` records the files in `output_directory`. Nothing is written yet."""
        self.output_directory, self._format, self._run = output_directory, label_format, run
        self._journal = journal
        self._image_directory = output_directory / self._format.image_subdirectory
        self._file_names: list[str] = []
        self._sizes_hw: list[tuple[int, ...]] = []
        self._detections_per_image: list[Detections] = []
        self._stem_counts = Counter[str]()

    def add_image(
        self, file_name: str, image: Image, detections: Detections, source_path: str | None = None
    ) -> Callable[[], None]:
        """Record an image's detections, and return a thread-safe callable that writes the image.

        The file at `source_path` is copied if all tools decode it to the same pixels as `image`;
        otherwise `image` is encoded.
        """
        if not self._file_names:
            self._journal.mark_generated_directory(self.output_directory)
        compatible_suffix = get_compatible_suffix(source_path) if source_path else ""
        allow_lossy = not source_path or PurePath(source_path).suffix.lower() in (".jpg", ".jpeg")
        suffix = compatible_suffix or (
            ".jpg" if allow_lossy and max(image.shape) <= _MAX_JPEG_SIDE else ".png"
        )
        self._file_names.append(self._reserve_unique_stem(file_name) + suffix)
        self._sizes_hw.append(image.shape[:2])
        self._detections_per_image.append(detections)
        path = self._image_directory / self._file_names[-1]

        def write_image() -> None:
            with self._journal.write_file(path) as temporary_path:
                if source_path and compatible_suffix:
                    shutil.copyfile(source_path, temporary_path)
                else:
                    PIL.Image.fromarray(image).save(
                        temporary_path, quality=_JPEG_QUALITY, subsampling=0
                    )

        return write_image

    def write_labels(self) -> Path:
        detections = Detections.concatenate(self._detections_per_image)
        classes = self._run.record.classes
        boxes_xyxy = detections.boxes_xyxy.astype(np.float64).round(2)
        masks = detections.segmentations
        box_counts = [len(per_image.scores) for per_image in self._detections_per_image]
        run_name = _sanitize_file_name(self._run.directory.resolve().name)
        dataset = Dataset(
            source=f"divalign run {run_name}",
            classes=classes,
            category_ids=tuple(range(1, len(classes) + 1)),
            root=self._image_directory.resolve(),
            file_names=to_string_array(self._file_names),
            image_ids=to_string_array([str(index + 1) for index in range(len(self._file_names))]),
            sizes_hw=np.array(self._sizes_hw, np.int32),
            box_starts=compute_offsets(np.array(box_counts)),
            boxes_xyxy=boxes_xyxy,
            labels=detections.labels.astype(np.int64),
            areas=compute_box_areas(boxes_xyxy),
            crowd=np.zeros(len(boxes_xyxy), np.bool_),
            difficult=np.zeros(len(boxes_xyxy), np.bool_),
            masks=None if masks is None else pack_masks([mask.encode() for mask in masks.tolist()]),
        )
        with self._journal.write_tree(self.output_directory) as temporary_directory:
            self._format.write(
                PredictedLabels(dataset, detections.scores.astype(float).round(4)),
                temporary_directory,
            )
            write_label_manifest(temporary_directory)
            record_model_labels(dataset, temporary_directory)
        return self.output_directory

    def _reserve_unique_stem(self, name: str) -> str:
        """Return an unused stem: that of `name`, else prefixed with its parent, else numbered."""
        path = PurePath(name)
        stem = _sanitize_file_name(path.stem)
        if self._stem_counts[normalize_name(stem)]:
            stem = _sanitize_file_name(f"{path.parent.name}-{path.stem}")
        if not stem or is_non_label_text_file(f"{stem}.txt"):
            stem = f"image-{stem}"
        unique_stem = stem
        while self._stem_counts[normalize_name(unique_stem)]:
            self._stem_counts[normalize_name(stem)] += 1
            unique_stem = f"{stem}-{self._stem_counts[normalize_name(stem)]}"
        self._stem_counts[normalize_name(unique_stem)] += 1
        return unique_stem


def _sanitize_file_name(name: str) -> str:
    """Replace the characters that are unsafe in URLs, file lists or other file systems."""
    sanitized_name = re.sub(r"[^\w.-]+", "_", unicodedata.normalize("NFC", name)).lstrip(".-")
    return sanitized_name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore")
