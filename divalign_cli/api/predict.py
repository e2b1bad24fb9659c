"""The `predict` API: detect in directories and videos, and stream the results to files."""

import logging
from collections import deque
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from divalign_cli.api.load import iter_video_results
from divalign_cli.datasets.frame_sampling import format_frame_file_name
from divalign_cli.datasets.names import format_count
from divalign_cli.datasets.results import ImageResults, write_results
from divalign_cli.datasets.writers.label_formats import get_label_format
from divalign_cli.engine.analysis.ood_warning import OutOfDistributionCounter
from divalign_cli.engine.inference.input_files import (
    InputFile,
    PredictionInputs,
    escape_surrogates,
    find_prediction_inputs,
)
from divalign_cli.engine.inference.postprocessing import MinScores, PostProcessor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scaling import Scale, parse_scale
from divalign_cli.engine.inference.source_prediction import iter_predictions
from divalign_cli.errors import InputError, RunError
from divalign_cli.media.frame_sources import (
    MAX_CHUNK_BYTES,
    ImageFileSource,
    VideoSource,
    check_frame_stride,
)
from divalign_cli.reports.label_exporter import LABELS_DIRECTORY_NAME, LabelExporter
from divalign_cli.reports.visualization_writer import (
    DETECTIONS_FILE_NAME,
    SKIPPED_FILE_NAME,
    VISUALIZATION_DIRECTORY_NAME,
    VisualizationWriter,
)
from divalign_cli.runs import create_run_directory, find_run
from divalign_cli.runtime.cores import get_usable_core_count
from divalign_cli.runtime.files import write_text
from divalign_cli.runtime.output_journal import OutputJournal
from divalign_cli.runtime.progress import track_progress
from divalign_cli.structures import Detections, Image

_MAX_WRITER_THREADS = 8
_log = logging.getLogger(__name__)


@dataclass
class PredictionResult:
    """The files that `predict` wrote, and the numbers of images, frames and detections in them."""

    results: Path  # the COCO results file
    drawn: Path | None  # the directory of visualizations
    skipped: list[str]  # the error of each file that was not fully read, as in `skipped.txt`
    images: int = 0
    detections: int = 0
    frames: int = 0  # the number of video frames
    labels: Path | None = None  # the model-labelled dataset
    unfamiliar: float | None = None  # the out-of-distribution fraction of the images, if known


def predict(
    images: Sequence[str | Path] | str | Path,
    run: str | Path | None = None,
    *,
    out: str | Path | None = None,
    threshold: MinScores = None,
    raw: bool = False,
    scale: str | float | None = None,
    agnostic_nms: bool | None = None,
    every: int = 1,
    draw: bool = True,
    labels: str | None = None,
    device: str = "auto",
) -> PredictionResult:
    """Write a COCO results file and visualizations to `out`, or to a new directory under `./runs`.

    `images` are image files, videos and directories, or one annotation file, whose ids the results
    then use. `threshold`, `raw`, `scale`, `agnostic_nms` and `every` are those of `Model.stream`.
    With `labels`, which is "yolo", "coco", "cvat" or "label-studio", the images and detections are
    also written as a dataset. The output of an interrupted call is replaced, and nothing else.
    """
    check_frame_stride(every)
    label_format = None if labels is None else get_label_format(labels)
    output_directory = None if out is None else Path(out).expanduser()
    output_names = [DETECTIONS_FILE_NAME, VISUALIZATION_DIRECTORY_NAME, SKIPPED_FILE_NAME]
    output_names += [LABELS_DIRECTORY_NAME] if label_format else []
    if output_directory:
        OutputJournal(output_directory, "predict", output_names).check_available()
    resolved_run = find_run(run)
    classes = resolved_run.record.classes
    postprocessor = PostProcessor.from_run(resolved_run).apply_options(threshold, raw, agnostic_nms)
    parsed_scale = parse_scale(scale, resolved_run.settings.input)
    input_paths = [images] if isinstance(images, str | Path) else images
    inputs = find_prediction_inputs(input_paths, classes)
    is_unlisted = [category_id is None for category_id in inputs.category_ids]
    postprocessor = replace(
        postprocessor, thresholds=np.where(is_unlisted, np.inf, postprocessor.thresholds)
    )

    predictor = Predictor.from_run(resolved_run, device)
    predictor = predictor.lift_detection_limit(postprocessor.uncapped_score)
    output_directory = output_directory or create_run_directory("predict")
    journal = OutputJournal(output_directory, "predict", output_names)
    result = PredictionResult(
        output_directory / DETECTIONS_FILE_NAME,
        output_directory / VISUALIZATION_DIRECTORY_NAME if draw else None,
        list(inputs.skip_reasons),
    )
    input_files = [*inputs.images, *inputs.videos]
    job = _PredictionJob(
        predictor,
        postprocessor,
        parsed_scale,
        result,
        VisualizationWriter(result.drawn, input_files, classes, journal) if result.drawn else None,
        label_format
        and LabelExporter(
            output_directory / LABELS_DIRECTORY_NAME, label_format, resolved_run, journal
        ),
        OutOfDistributionCounter(resolved_run),
        _BackgroundWriter(),
    )
    with journal.start_writing():
        with (
            journal.write_file(result.results) as temporary_path,
            closing(job.iter_results(inputs, every)) as image_results,
        ):
            write_results(temporary_path, image_results, classes, inputs.category_ids)
        result.unfamiliar = job.ood_counter.unfamiliar_fraction
        job.ood_counter.warn_on_domain_shift(input_paths)
        if result.skipped:
            lines = (" ".join(escape_surrogates(reason).splitlines()) for reason in result.skipped)
            with journal.write_file(output_directory / SKIPPED_FILE_NAME) as temporary_path:
                write_text(temporary_path, "\n".join(lines) + "\n")
        if errors := job.writer.error_messages:
            raise RunError(
                f"{result.results} is complete, but {format_count(len(errors), 'file')} could not "
                f"be written. Fix the cause, and run the command again. First error: {errors[0]}"
            )
        result.labels = job.label_exporter.write_labels() if job.label_exporter else None
    return result


class _BackgroundWriter:
    """Saves images in threads, with at most one chunk pending. Errors are collected, not raised."""

    def __init__(self) -> None:
        self.error_messages: list[str] = []
        self._executor = ThreadPoolExecutor(min(get_usable_core_count(), _MAX_WRITER_THREADS))
        self._pending: deque[tuple[Future[object], int]] = deque()
        self._pending_bytes = 0

    def submit_write(self, write_image: Callable[[], object], image: Image) -> None:
        self.wait_for_writes(MAX_CHUNK_BYTES - image.nbytes)
        self._pending.append((self._executor.submit(write_image), image.nbytes))
        self._pending_bytes += image.nbytes

    def wait_for_writes(self, max_pending_bytes: int = 0) -> None:
        while self._pending and self._pending_bytes > max_pending_bytes:
            future, byte_count = self._pending.popleft()
            self._pending_bytes -= byte_count
            try:
                future.result()
            except OSError as error:
                self.error_messages.append(str(error))

    def close(self) -> None:
        self._executor.shutdown(cancel_futures=True)


@dataclass
class _PredictionJob:
    """The state of one `predict` call. It updates the counts in `result` as it yields."""

    predictor: Predictor
    postprocessor: PostProcessor
    scale: Scale
    result: PredictionResult
    visualizer: VisualizationWriter | None
    label_exporter: LabelExporter | None
    ood_counter: OutOfDistributionCounter
    writer: _BackgroundWriter

    def iter_results(self, inputs: PredictionInputs, frame_stride: int) -> Generator[ImageResults]:
        """Yield the results of all images, and then those of each video's frames."""
        with closing(self.writer):
            yield from self._iter_image_results(inputs.images)
            first_image_id = len(inputs.images) + 1
            for file in inputs.videos:
                first_image_id += yield from self._iter_frame_results(
                    file, frame_stride, first_image_id
                )
            self.writer.wait_for_writes()
        if not self.result.images + self.result.frames:
            raise InputError("No image or video could be read, so there are no results.")

    def _iter_image_results(self, files: Sequence[InputFile]) -> Iterator[ImageResults]:
        source = ImageFileSource(
            [file.path for file in files],
            self.predictor.input_settings.value_range,
            format_count(len(files), "image"),
            on_error=self._skip_file,
        )
        with (
            closing(iter_predictions(self.predictor, source, self.scale)) as predictions,
            track_progress("Detecting", len(files)) as progress,
        ):
            for index, _, image, raw_detections in predictions:
                file, detections = files[index], self.postprocessor(raw_detections)
                if self.visualizer:
                    self.writer.submit_write(
                        self.visualizer.add_image(file, image, detections), image
                    )
                self._record_image(file.file_name, image, detections, file.path)
                self.result.images += 1
                yield ImageResults(file.file_name, file.image_id, detections)
                progress.advance()

    def _iter_frame_results(
        self, file: InputFile, frame_stride: int, first_image_id: int
    ) -> Generator[ImageResults, None, int]:
        """Yield the results of one video, and return the number of image ids that it used."""
        try:
            value_range = self.predictor.input_settings.value_range
            source = VideoSource(file.path, frame_stride, value_range, file.stream_index)
        except InputError as error:
            self._skip_file(error)
            return 0
        frame_index, video_name = -1, Path(file.file_name)
        results = iter_video_results(self.predictor, self.postprocessor, source, self.scale)
        if self.visualizer:
            results = self.visualizer.add_video(
                file, source.reader, results, self.writer.error_messages
            )
        with closing(results), track_progress(video_name.name, source.frame_count) as progress:
            for frame_index, timestamp, image, detections in results:
                frame_name = format_frame_file_name(video_name.name, frame_index, file.stream_index)
                self._record_image(str(video_name.with_name(frame_name)), image, detections)
                self.result.frames += 1
                image_id = first_image_id + frame_index
                yield ImageResults(
                    file.file_name,
                    image_id,
                    detections,
                    frame_index,
                    timestamp,
                    image.shape[:2],
                    file.stream_index,
                )
                progress.advance(frame_stride)
        if source.reader.decode_warning:
            self.result.skipped.append(source.reader.decode_warning)
        return frame_index + 1

    def _record_image(
        self, file_name: str, image: Image, detections: Detections, source_path: str | None = None
    ) -> None:
        if self.label_exporter:
            write_image = self.label_exporter.add_image(file_name, image, detections, source_path)
            self.writer.submit_write(write_image, image)
        self.ood_counter.count_image(detections)
        self.result.detections += len(detections)

    def _skip_file(self, error: InputError) -> None:
        _log.warning("%s", error)
        self.result.skipped.append(str(error))
