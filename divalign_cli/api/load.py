"""A trained run as an object that detects in images and videos."""

import logging
from collections.abc import Generator, Sequence
from contextlib import closing
from pathlib import Path

import PIL.Image

from divalign_cli.datasets.file_tree import get_suffix
from divalign_cli.engine.inference.postprocessing import MinScores, PostProcessor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.scale_search import MIN_DATASET_SIZE, select_scale
from divalign_cli.engine.inference.scaling import FixedScale, Scale, parse_scale
from divalign_cli.engine.inference.source_prediction import iter_predictions
from divalign_cli.engine.inference.stream_scale import StreamScaleSelector
from divalign_cli.errors import InputError
from divalign_cli.media.frame_sources import ArraySource, VideoSource
from divalign_cli.media.images import from_pillow, read_image
from divalign_cli.media.video import VIDEO_SUFFIXES
from divalign_cli.runs import Run, find_run
from divalign_cli.structures import Detections, FrameResult, Image, check_image

ImageInput = Image | PIL.Image.Image | str | Path
_log = logging.getLogger(__name__)


class Model:
    """A trained run's detector, with its classes, calibrator and thresholds. `load` creates one."""

    def __init__(self, run: Run, device: str) -> None:
        self.classes = run.record.classes
        self.settings = run.settings
        self.postprocessor = PostProcessor.from_run(run)
        self.predictor = Predictor.from_run(run, device)
        self._stream_scales = StreamScaleSelector(self.predictor)

    def predict(
        self,
        images: Sequence[ImageInput],
        *,
        threshold: MinScores = None,
        raw: bool = False,
        scale: str | float | None = None,
        agnostic_nms: bool | None = None,
    ) -> list[Detections]:
        """Detect in each (H, W, 3) uint8 RGB array, PIL image or file; boxes are in upright pixels.

        Scores are calibrated if the run is, unless `raw`. Each class is filtered at the run's
        threshold for it, or all at `threshold`; 0 keeps all, as AP needs. `{"car": 0.6}` changes
        one class, and the key "*" sets the threshold of all other classes.

        With `agnostic_nms`, boxes of different classes suppress each other. The default is the
        run's choice, or False if `threshold` is 0.

        `scale` is the size of objects in pixels relative to the training images, so with 1 a wider
        scene is tiled. "fit" resizes each image to the training size. "auto" searches once per call
        for 8 or more images, and takes fewer for frames of a camera, whose scale it remembers. The
        default is the run's `input.scale`.
        """
        postprocessor = self.postprocessor.apply_options(threshold, raw, agnostic_nms)
        parsed_scale = parse_scale(scale, self.settings.input)
        decoded_images = self._decode_images(images)
        if parsed_scale == "auto" and len(decoded_images) < MIN_DATASET_SIZE:
            scales = self._stream_scales.select_scales(decoded_images)
        else:
            selection = select_scale(self.predictor, ArraySource(decoded_images), parsed_scale)
            scales = selection.get_scales(decoded_images)
        predictor = self.predictor.lift_detection_limit(postprocessor.uncapped_score)
        return list(map(postprocessor, predictor.predict_images(decoded_images, scales)))

    def select_scale(self, images: Sequence[ImageInput]) -> FixedScale:
        """Return the scale that "auto" selects for `images`, to pass as `scale` in later calls."""
        parse_scale("auto", self.settings.input)
        source = ArraySource(self._decode_images(images))
        return select_scale(self.predictor, source, "auto").main_scale

    def stream(
        self,
        video: str | Path,
        *,
        every: int = 1,
        threshold: MinScores = None,
        raw: bool = False,
        scale: str | float | None = None,
        agnostic_nms: bool | None = None,
        stream_index: int | None = None,
    ) -> Generator[FrameResult]:
        """Yield each frame of a video, or each `every`th, with its detections, in constant memory.

            for frame, time, image, detections in load().stream("gate.mp4"):
                print(time, len(detections))

        A truncated or corrupt file yields the frames that can be decoded, and then logs a warning.
        `stream_index` selects one of several video streams, from 0. The other options are those of
        `predict`.
        """
        if not isinstance(video, str | Path):
            raise InputError("stream takes the path of a video. Give a camera's frames to predict.")
        postprocessor = self.postprocessor.apply_options(threshold, raw, agnostic_nms)
        parsed_scale = parse_scale(scale, self.settings.input)
        source = VideoSource(video, every, self.predictor.input_settings.value_range, stream_index)
        return iter_video_results(self.predictor, postprocessor, source, parsed_scale)

    def _decode_images(self, images: Sequence[ImageInput]) -> list[Image]:
        if isinstance(images, str | Path):
            _reject_video(images)
        if isinstance(images, str | Path | PIL.Image.Image) or getattr(images, "ndim", 4) != 4:
            raise InputError("predict takes a list of images. For one, write predict([image]).")
        return [_decode_image(image, self.settings.input.value_range) for image in images]


def load(run: str | Path | None = None, device: str = "auto") -> Model:
    """Load the detector of a finished run; without `run`, of the newest under `./runs`."""
    return Model(find_run(run), device)


def iter_video_results(
    predictor: Predictor, postprocessor: PostProcessor, source: VideoSource, scale: Scale
) -> Generator[FrameResult]:
    """Yield the post-processed result of each frame, then log any decoding problem."""
    predictor = predictor.lift_detection_limit(postprocessor.uncapped_score)
    with closing(iter_predictions(predictor, source, scale)) as results:
        for result in results:
            yield result._replace(detections=postprocessor(result.detections))
    if source.reader.decode_warning:
        _log.warning("%s", source.reader.decode_warning)


def _decode_image(image: ImageInput, value_range: list[float]) -> Image:
    if isinstance(image, str | Path):
        _reject_video(image)
        return read_image(image, value_range)
    if isinstance(image, PIL.Image.Image):
        return from_pillow(image, value_range)
    check_image(image)
    return image


def _reject_video(path: str | Path) -> None:
    if get_suffix(str(path)) in VIDEO_SUFFIXES:
        raise InputError(f"{path} is a video. Loop over model.stream(video) for its frames.")
