"""Measure images per second from files to boxes, against fp32 torchvision with the same weights.

torchvision has no equivalent of `robust`, whose baseline is its own network in fp32 in the same
plain loop. Each detector is first trained briefly, because the cost of NMS depends on its scores.
"""

import argparse
import time
from collections.abc import Callable
from copy import deepcopy
from functools import partial
from pathlib import Path

import PIL.Image
import torch
from torchvision.transforms.functional import resize, to_tensor

from benchmarks.common import (
    describe_machine,
    format_median_range,
    format_ratios,
    print_row,
    use_temporary_directory,
    write_street_dataset,
)
from benchmarks.torchvision_baseline import build_stock_model
from benchmarks.training import PAPER_SIZE_WH, SMALL_SIZE_WH
from divalign_cli import load, train
from divalign_cli.datasets import Dataset, load_dataset
from divalign_cli.detectors import Detector
from divalign_cli.engine.inference.source_prediction import predict_dataset
from divalign_cli.engine.inference.torch_detector import TorchDetector
from divalign_cli.loading.geometry import compute_input_hw
from divalign_cli.settings import ResolvedInputSettings
from divalign_cli.structures.image_batch import ImageBatch

SHORT_TRAINING_OVERRIDES = {"train.steps": 40, "data.val_fraction": 0, "model.standardise": False}
BASELINE_BATCH_SIZE = 8
SLOWEST_CORRUPTIONS = ("zoom_blur", "snow", "spatter")  # in imagecorruptions


class Fp32Baseline(torch.nn.Module):
    """A divalign detector in fp32, with the call signature of a torchvision detector."""

    def __init__(self, detector: Detector, input_settings: ResolvedInputSettings) -> None:
        super().__init__()
        self.detector, self.input_settings = deepcopy(detector), input_settings
        self.detector.configure_device(detector.device, "fp32")

    def forward(self, images: list[torch.Tensor]) -> list[dict[str, torch.Tensor]]:
        size_hw = compute_input_hw(*images[0].shape[1:], self.input_settings)
        resized = (resize(torch.stack(images), list(size_hw)) * 255).round().byte()
        image_batch = ImageBatch.from_images(resized.permute(0, 2, 3, 1).cpu().numpy()).to(
            self.detector.device
        )
        return list(map(vars, self.detector.detect(self.detector.features(image_batch))))


@torch.no_grad()
def predict_baseline_scores(baseline: torch.nn.Module, dataset: Dataset) -> list[torch.Tensor]:
    device, scores = next(baseline.parameters()).device, []
    for indices in torch.arange(len(dataset)).split(BASELINE_BATCH_SIZE):
        pil_images = [
            PIL.Image.open(dataset.get_image_path(int(index))).convert("RGB") for index in indices
        ]
        scores += [
            output["scores"].cpu()
            for output in baseline([to_tensor(image).to(device) for image in pil_images])
        ]
    return scores


def measure_images_per_second(function: Callable[[], object], image_count: int) -> float:
    start_time = time.perf_counter()
    function()
    return image_count / (time.perf_counter() - start_time)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--presets", nargs="*", default=["robust", "small-fcos", "small-rcnn"])
    parser.add_argument("--images", type=int, default=80)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--device", default="auto")
    options = parser.parse_args()
    print(describe_machine(options.device))
    headings = ["Files", "divalign", "Plain", "Over plain", "Mean top score: divalign, plain"]
    headings += [f"With {name}" for name in SLOWEST_CORRUPTIONS]
    print_row("Images/s", *headings, heading=True)
    with use_temporary_directory():
        sources = {
            f"{width}x{height}": write_street_dataset(
                Path(str(width)), options.images, (width, height)
            )
            for width, height in (SMALL_SIZE_WH, PAPER_SIZE_WH)
        }
        for preset in options.presets:
            train_source, device = next(iter(sources.values())), options.device
            run = train(
                preset,
                train=train_source,
                method="source-only",
                overrides=SHORT_TRAINING_OVERRIDES,
                device=device,
            )
            model = load(run.run, device)
            torch_detector = model.predictor.detector
            assert isinstance(torch_detector, TorchDetector)
            detector = torch_detector.network
            if model.settings.model.detail_backbone:
                baseline: torch.nn.Module = Fp32Baseline(detector, model.settings.input)
            else:
                baseline = build_stock_model(
                    detector, model.settings, len(model.classes), False
                ).eval()
            for size, source in sources.items():
                dataset = load_dataset(source, "test")
                run_divalign = partial(predict_dataset, model.predictor, dataset, "fit")
                run_baseline = partial(predict_baseline_scores, baseline, dataset)
                prediction, baseline_scores = run_divalign(), run_baseline()  # also a warm-up
                divalign_scores = [detections.scores for detections in prediction.per_image]
                mean_top_scores = [
                    sum(image_scores[0] for image_scores in all_scores if len(image_scores))
                    / len(dataset)
                    for all_scores in (divalign_scores, baseline_scores)
                ]
                rates_by_round = [
                    (
                        measure_images_per_second(run_divalign, len(dataset)),
                        measure_images_per_second(run_baseline, len(dataset)),
                    )
                    for _ in range(options.rounds)
                ]
                divalign_rates, baseline_rates = zip(*rates_by_round, strict=True)
                corrupted_rates = [
                    format_median_range(
                        [
                            measure_images_per_second(
                                partial(run_divalign, corruption=(name, 3)), len(dataset)
                            )
                        ]
                    )
                    for name in SLOWEST_CORRUPTIONS
                ]
                cells = (
                    format_median_range(divalign_rates),
                    format_median_range(baseline_rates),
                    format_ratios(divalign_rates, baseline_rates),
                )
                print_row(
                    f"`{preset}`",
                    size,
                    *cells,
                    "{:.3f}, {:.3f}".format(*mean_top_scores),
                    *corrupted_rates,
                )


if __name__ == "__main__":
    main()
