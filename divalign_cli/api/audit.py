"""The `audit` API: domain shift and estimated accuracy on unlabelled images."""

import logging
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from divalign_cli.datasets import ReadOptions, load_dataset
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.engine.analysis.accuracy_estimation import AccuracyEstimates
from divalign_cli.engine.analysis.audit_result import AuditResult
from divalign_cli.engine.analysis.ood_scoring import IN_DISTRIBUTION_THRESHOLD
from divalign_cli.engine.analysis.source_summary import load_or_create_source_summary
from divalign_cli.engine.inference.input_files import InputFile, escape_surrogates
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scale_search import CONFIDENT_SCORE
from divalign_cli.engine.inference.scaling import Scale, parse_scale
from divalign_cli.engine.inference.source_prediction import iter_predictions
from divalign_cli.errors import InputError
from divalign_cli.media.frame_sources import ImageFileSource
from divalign_cli.reports.page.audit import AuditedImage, render_audit_html
from divalign_cli.runs import create_run_directory, find_run
from divalign_cli.runtime.files import write_json, write_text
from divalign_cli.runtime.output_journal import OutputJournal
from divalign_cli.runtime.progress import track_progress
from divalign_cli.structures import DetectionTable

AUDIT_HTML_FILE_NAME, AUDIT_JSON_FILE_NAME = "audit.html", "audit.json"
_OUTPUT_NAMES = (AUDIT_HTML_FILE_NAME, AUDIT_JSON_FILE_NAME)
_NO_VAL_REASON = "the run has no validation set with enough detections to compare with."
_log = logging.getLogger(__name__)


def audit(
    data: str | Path,
    run: str | Path | None = None,
    *,
    out: str | Path | None = None,
    sample: int = 300,
    scale: str | float | None = None,
    reading: ReadOptions | None = None,
    device: str = "auto",
) -> AuditResult:
    """Measure the domain shift of the images or videos in `data`, and estimate a run's accuracy.

    It uses up to `sample` images, and reads no labels. An HTML page and a JSON file are written to
    `out`, or to a new directory under `./runs`.
    """
    if sample < 1:
        raise InputError(f"--sample must be a number of images, from 1, not {sample}.")
    output_directory = None if out is None else Path(out).expanduser()
    if output_directory:
        OutputJournal(output_directory, "audit", _OUTPUT_NAMES).check_available()
    resolved_run = find_run(run)
    parsed_scale = parse_scale(scale, resolved_run.settings.input)
    read_options = replace(reading or ReadOptions(), skip_bad=True)
    dataset = load_dataset(data, "unlabelled", read_options, check_images=False)
    summary = load_or_create_source_summary(resolved_run, device)
    postprocessor = PostProcessor.from_run(resolved_run)

    paths, file_names = get_image_paths(dataset), dataset.file_names.tolist()
    # A regular stride could alias with a camera's day and night.
    rows = np.sort(np.random.default_rng(0).permutation(len(paths))[:sample]).tolist()
    files = [InputFile(paths[row], escape_surrogates(file_names[row]), row) for row in rows]
    predictor, data_name = Predictor.from_run(resolved_run, device), escape_surrogates(str(data))
    # A constant, because the estimate of mAP must not depend on the run's thresholds.
    predictor = predictor.lift_detection_limit(CONFIDENT_SCORE)
    if not (audited_images := _predict_files(predictor, files, data_name, parsed_scale)):
        raise InputError(f"{data}: no image could be read.")

    per_image = [image.detections for image in audited_images]
    embeddings = np.array([detections.embedding for detections in per_image])
    distances = summary.ood_scorer.compute_distances(embeddings)
    estimates, estimator = AccuracyEstimates(declined=_NO_VAL_REASON), summary.estimator
    if estimator:
        table = DetectionTable.from_detections(per_image)
        sizes_hw = np.array([image.size_hw for image in audited_images])
        estimates = estimator(
            table,
            sizes_hw,
            distances,
            postprocessor.thresholds,
            postprocessor.compute_keep_mask(table),
        )
    output_directory = output_directory or create_run_directory("audit")
    result = AuditResult(
        run=resolved_run.directory,
        data=data_name,
        images=len(audited_images),
        available=len(dataset) - len(files) + len(audited_images),
        unfamiliar=float(np.mean(distances > IN_DISTRIBUTION_THRESHOLD)),
        distance=float(np.median(distances)),
        val_map50=estimator.val_map50 if estimator else None,
        page=output_directory / AUDIT_HTML_FILE_NAME,
        **vars(estimates),
    )
    page = render_audit_html(
        result, audited_images, distances, postprocessor, resolved_run.settings.input
    )
    journal = OutputJournal(output_directory, "audit", _OUTPUT_NAMES)
    with journal.start_writing(), journal.write_tree(output_directory) as temporary_directory:
        write_text(temporary_directory / AUDIT_HTML_FILE_NAME, page)
        write_json(temporary_directory / AUDIT_JSON_FILE_NAME, result.to_json())
    return result


def _predict_files(
    predictor: Predictor, files: Sequence[InputFile], data_name: str, scale: Scale
) -> list[AuditedImage]:
    """Return the raw detections of the readable `files`, and log a warning for each other one."""
    source = ImageFileSource(
        [file.path for file in files],
        predictor.input_settings.value_range,
        data_name,
        on_error=partial(_log.warning, "%s"),
    )
    audited_images = []
    with track_progress("Detecting", len(files)) as progress:
        for index, _, image, detections in iter_predictions(predictor, source, scale):
            audited_images.append(AuditedImage(files[index], image.shape[:2], detections))
            progress.advance()
    return audited_images
