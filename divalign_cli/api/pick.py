"""The `pick` API: select the images of a new domain that are most informative to label."""

import logging
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from divalign_cli.datasets import IMAGE_SUFFIXES, Dataset, ReadOptions, load_dataset, read_image
from divalign_cli.datasets.file_tree import get_suffix
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.datasets.load import parse_source
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.writers.label_formats import get_label_format
from divalign_cli.engine.analysis.image_selection import (
    compute_class_uncertainty,
    select_candidate_images,
    select_images_to_label,
)
from divalign_cli.engine.inference.input_files import escape_surrogates
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scaling import parse_scale
from divalign_cli.engine.inference.source_prediction import predict_dataset
from divalign_cli.errors import InputError
from divalign_cli.media.video import VIDEO_SUFFIXES
from divalign_cli.reports.label_exporter import LabelExporter
from divalign_cli.runs import Run, find_run
from divalign_cli.runtime.output_journal import OutputJournal
from divalign_cli.runtime.progress import track_progress
from divalign_cli.runtime.shell import quote_shell_argument

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class PickResult:
    """The images that `pick` selected, and the dataset that it wrote."""

    picked: list[str]  # file names as `predict` reports them, the most informative first
    folder: Path  # the output directory
    candidates: int  # the number of images that it selected from
    detections: int  # the number of model-labelled boxes
    next_command: str  # fine-tunes on the output directory, once its labels are corrected

    def to_json(self) -> dict[str, Any]:
        return vars(self) | {"folder": str(self.folder)}


def pick(
    data: str | Path,
    run: str | Path | None = None,
    *,
    count: int = 20,
    out: str | Path,
    labels: str = "coco",
    scale: str | float | None = None,
    device: str = "auto",
) -> PickResult:
    """Write the `count` most informative images of `data` to `out`, as a dataset to correct.

    `data` holds images or videos, and any labels in it are ignored. The run's detections are
    written in the format `labels`, which is "yolo", "coco", "cvat" or "label-studio". `scale` is
    that of `Model.predict`. `out` must be new, empty, or the output of an interrupted call.
    """
    if count < 1:
        raise InputError(f"--count must be a number of images, from 1, not {count}.")
    resolved_run = find_run(run)
    parsed_scale = parse_scale(scale, resolved_run.settings.input)
    journal = OutputJournal(Path(out).expanduser(), "pick")
    exporter = LabelExporter(journal.directory, get_label_format(labels), resolved_run, journal)
    journal.check_available()
    dataset = load_dataset(data, "unlabelled", ReadOptions(skip_bad=True))
    candidates = select_candidate_images(dataset, resolved_run.read_split().load_manifest(), count)
    postprocessor = PostProcessor.from_run(resolved_run)
    predictor = Predictor.from_run(resolved_run, device)
    predictor = predictor.lift_detection_limit(postprocessor.uncapped_score)
    with track_progress("Detecting", len(candidates)) as progress:
        per_image = predict_dataset(predictor, candidates, parsed_scale, progress.advance).per_image

    class_count = len(predictor.detector.classes)
    selected_indices = select_images_to_label(
        candidates,
        np.array([detections.embedding for detections in per_image]),
        np.array([compute_class_uncertainty(detections, class_count) for detections in per_image]),
        count,
    )
    if len(selected_indices) < count:
        _log.warning(
            f"Picked only {format_count(len(selected_indices), 'image')}: all other images of "
            f"{candidates.source} are near-duplicates of these."
        )
    paths, file_names = get_image_paths(candidates), _get_display_names(data, candidates)
    detection_count = 0
    with journal.start_writing():
        for index in selected_indices:
            image = read_image(paths[index], predictor.input_settings.value_range)
            detections = postprocessor(per_image[index])
            exporter.add_image(file_names[index], image, detections, paths[index])()
            detection_count += len(detections)
        output_directory = exporter.write_labels()
    return PickResult(
        [file_names[index] for index in selected_indices],
        output_directory,
        len(candidates),
        detection_count,
        _format_fine_tuning_command(resolved_run, output_directory),
    )


def _format_fine_tuning_command(run: Run, labelled_directory: Path) -> str:
    data_settings = run.settings.data
    sources = (data_settings.train, *data_settings.more_train, labelled_directory)
    options = [
        ("--from", run.directory),
        *(("--train", source) for source in sources),
        *(("--rename", f"{old}={new}") for old, new in data_settings.rename.items()),
        *(("--drop", name) for name in data_settings.drop),
    ]
    arguments = (f"{option} {quote_shell_argument(value)}" for option, value in options)
    return " ".join(["divalign train", *arguments])


def _get_display_names(data: str | Path, dataset: Dataset) -> list[str]:
    """Return an annotation file's own file names, or else paths that start with `data`.

    A sampled frame is named as if it were in its video's directory.
    """
    path, split_name = parse_source(data)
    file_names = dataset.file_names.tolist()
    is_annotation_file = (
        path.is_file() and get_suffix(path.name) not in IMAGE_SUFFIXES | VIDEO_SUFFIXES
    )
    if split_name or is_annotation_file:
        return list(map(escape_surrogates, file_names))
    directory = path if path.is_dir() else path.parent
    video_names = [""] * len(file_names) if dataset.videos is None else dataset.videos.tolist()
    display_paths = (
        (directory / video_name).with_name(Path(file_name).name)
        if (directory / video_name).is_file()
        else directory / file_name
        for file_name, video_name in zip(file_names, video_names, strict=True)
    )
    return [escape_surrogates(display_path.as_posix()) for display_path in display_paths]
