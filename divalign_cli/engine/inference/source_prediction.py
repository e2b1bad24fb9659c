"""The one inference loop: from a source of frames to raw detections."""

from collections.abc import Callable, Generator
from contextlib import closing
from functools import partial
from typing import NamedTuple

import numpy as np

from divalign_cli.corruptions import corrupt
from divalign_cli.datasets import Dataset
from divalign_cli.datasets.image_info import get_image_paths
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scale_search import ScaleSelection, select_scale
from divalign_cli.engine.inference.scaling import Scale
from divalign_cli.media.frame_sources import FrameSource, ImageFileSource
from divalign_cli.runtime import distributed
from divalign_cli.structures import Detections, DetectionTable, FrameResult, Image


class DatasetPrediction(NamedTuple):
    """The raw detections of each image of a dataset, and the scale that they were made at."""

    per_image: list[Detections]
    selection: ScaleSelection

    def to_table(self) -> DetectionTable:
        return DetectionTable.from_detections(self.per_image)


def iter_predictions(
    predictor: Predictor, source: FrameSource, scale: Scale | ScaleSelection
) -> Generator[FrameResult]:
    """Yield each frame of `source` with its raw detections. `auto` is resolved once, first."""
    selection = (
        scale if isinstance(scale, ScaleSelection) else select_scale(predictor, source, scale)
    )
    with closing(source.iter_chunks()) as chunks:
        for chunk in chunks:
            images = [frame.image for frame in chunk]
            per_image = predictor.predict_images(images, selection.get_scales(images))
            for frame, detections in zip(chunk, per_image, strict=True):
                yield FrameResult(frame.frame_index, frame.timestamp, frame.image, detections)


def predict_dataset(
    predictor: Predictor,
    dataset: Dataset,
    scale: Scale | ScaleSelection = "fit",
    on_progress: Callable[[int], None] = lambda image_count: None,
    corruption: tuple[str, int] | None = None,
) -> DatasetPrediction:
    """Detect in all images of `dataset`, sharded over the processes, which all get the result.

    With `corruption`, a name and a severity, each image is corrupted first, reproducibly.
    """
    source = ImageFileSource(
        get_image_paths(dataset),
        predictor.input_settings.value_range,
        dataset.source,
        transform=corruption and partial(_corrupt_image, *corruption),
        shard=distributed.get_rank_shard(),
    )
    selection = (
        scale
        if isinstance(scale, ScaleSelection)
        else distributed.run_on_rank_zero(partial(select_scale, predictor, source, scale))
    )
    local_detections = {}
    for result in iter_predictions(predictor, source, selection):
        local_detections[result.frame] = result.detections
        on_progress(distributed.get_world_size())
    shards = distributed.all_gather_values(local_detections)
    detections = {index: item for shard in shards for index, item in shard.items()}
    return DatasetPrediction([detections[index] for index in range(len(dataset))], selection)


def _corrupt_image(name: str, severity: int, image: Image, image_index: int) -> Image:
    return corrupt(image, name, severity, rng=np.random.default_rng(image_index))
