"""Running an `ImageDetector` at a fixed scale, on whole images or on tiles."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Self

from divalign_cli.engine.inference.detection_limit import LimitedDetector
from divalign_cli.engine.inference.protocol import ImageDetector
from divalign_cli.engine.inference.scaling import (
    FixedScale,
    compute_max_tile_hw,
    compute_resize_factor,
)
from divalign_cli.engine.inference.tiling import detect_in_tiles
from divalign_cli.settings import ResolvedInputSettings
from divalign_cli.structures import Detections, Image

if TYPE_CHECKING:
    from divalign_cli.runs import Run


@dataclass(frozen=True)
class Predictor:
    """A detector with the `input_settings` that it was trained with.

    Scores are raw; `PostProcessor` applies thresholds and calibration.

        predictor = Predictor.from_run(find_run("runs/robust"), "auto")
        (detections,) = predictor.predict_images([read_image("street.jpg")])
    """

    detector: ImageDetector
    input_settings: ResolvedInputSettings

    @classmethod
    def from_run(cls, run: Run, device: str, max_detections: int | None = None) -> Self:
        """Load the detector of a finished run. This imports torch."""
        from divalign_cli.engine.inference.torch_detector import TorchDetector

        return cls(TorchDetector.from_run(run, device, max_detections), run.settings.input)

    def lift_detection_limit(self, uncapped_score: float) -> Self:
        """Return a predictor whose limit per image spares raw scores from `uncapped_score` up."""
        if not isinstance(self.detector, LimitedDetector):
            return self
        return replace(self, detector=self.detector.lift_detection_limit(uncapped_score))

    def predict_images(
        self, images: Sequence[Image], scales: FixedScale | Sequence[FixedScale] = "fit"
    ) -> list[Detections]:
        """Detect at one scale, or one per image. An image that is then too large is tiled."""
        if isinstance(scales, str | float | int):
            scales = [scales] * len(images)
        detections, untiled_factors = {}, {}
        for index, (image, scale) in enumerate(zip(images, scales, strict=True)):
            height, width = size_hw = image.shape[0], image.shape[1]
            factor = compute_resize_factor(size_hw, self.input_settings, scale)
            max_tile_hw = compute_max_tile_hw(size_hw, self.input_settings)
            if height * factor > max_tile_hw[0] or width * factor > max_tile_hw[1]:
                detections[index] = detect_in_tiles(self.detector, image, max_tile_hw, factor)
            else:
                untiled_factors[index] = factor
        untiled = self.detector.detect(
            [images[index] for index in untiled_factors], list(untiled_factors.values())
        )
        detections.update(zip(untiled_factors, untiled, strict=True))
        return [detections[index] for index in range(len(images))]
