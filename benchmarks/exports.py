"""Compare the onnxruntime latency, from an array to boxes, of a run's exports and YOLO11n.

The models run in interleaved rounds, at batch size 1 and the same input size. YOLO11n has the run's
class count and random weights, so it detects nothing and its NMS takes no time. It needs
ultralytics, which is not a dependency of divalign: `pip install --no-deps ultralytics`.
"""

import argparse
import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean, median

import cv2
import numpy as np
import torch

from benchmarks.common import (
    format_median_range,
    format_ratios,
    print_row,
    use_temporary_directory,
    write_street_dataset,
)
from benchmarks.training import SMALL_SIZE_WH
from divalign_cli import export, train
from divalign_cli.engine.export.int8_validation import Int8Validator
from divalign_cli.engine.export.session import OnnxSession, create_inference_session
from divalign_cli.loading.geometry import compute_input_hw, resize_image
from divalign_cli.runs import find_run
from divalign_cli.structures import Detections, Image
from divalign_cli.structures.image_batch import compute_padded_hw

YOLO_NAME = "YOLO11n"
YOLO_THRESHOLD, YOLO_IOU, YOLO_PADDING = 0.25, 0.7, (114, 114, 114)  # ultralytics' defaults


def export_yolo(path: Path, size_hw: tuple[int, int], class_count: int) -> None:
    # Offline mode disables ultralytics' analytics. Its settings go to the temporary directory.
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="0", YOLO_VERBOSE="0")
    os.environ["YOLO_CONFIG_DIR"] = str(Path.cwd())
    import ultralytics

    model = ultralytics.YOLO("yolo11n.yaml")
    model.model, arguments = type(model.model)("yolo11n.yaml", nc=class_count), model.model.args
    model.model.args, model.model.task = arguments, "detect"
    path.write_bytes(Path(model.export(format="onnx", imgsz=size_hw, simplify=False)).read_bytes())


class YoloSession:
    """A YOLO graph with pre- and post-processing in OpenCV, which is faster than ultralytics'."""

    def __init__(self, path: Path) -> None:
        self.session = create_inference_session(str(path))
        self.height, self.width = self.session.get_inputs()[0].shape[2:]

    def __call__(self, image: Image) -> Detections:
        bottom, right = self.height - image.shape[0], self.width - image.shape[1]
        padded = cv2.copyMakeBorder(image, 0, bottom, 0, right, 0, value=YOLO_PADDING)
        image_nchw = padded.transpose(2, 0, 1)[None].astype(np.float32, "C") / 255
        (outputs,) = self.session.run(None, {"images": image_nchw})[0]  # (4 + K, P)
        rows = outputs[:, outputs[4:].max(0) > YOLO_THRESHOLD].T
        scores, labels = rows[:, 4:].max(1), rows[:, 4:].argmax(1)
        top_left, sizes_wh = rows[:, :2] - rows[:, 2:4] / 2, rows[:, 2:4]
        keep_indices = cv2.dnn.NMSBoxesBatched(
            np.hstack([top_left, sizes_wh]), scores, labels, 0, YOLO_IOU
        )
        candidates = Detections(np.hstack([top_left, top_left + sizes_wh]), scores, labels)
        return candidates[np.array(keep_indices, int)]


def resize_and_detect(
    detect: Callable[[Image], Detections], size_hw: tuple[int, int], image: Image
) -> Detections:
    """Resize `image` in OpenCV, then `detect`. The graph's own resize is several times slower."""
    detections = detect(resize_image(image, size_hw))
    scale_factors = np.tile(np.divide(image.shape[:2], size_hw)[::-1], 2)
    return Detections(detections.boxes_xyxy * scale_factors, detections.scores, detections.labels)


def measure_latency_ms(detect: Callable[[Image], Detections], images: Sequence[Image]) -> float:
    durations = []
    for image in images:
        start_time = time.perf_counter()
        detect(image)
        durations.append(time.perf_counter() - start_time)
    return 1000 * median(durations)


def compare_exports(
    run_directory: Path, model_directory: Path, options: argparse.Namespace
) -> None:
    run = find_run(run_directory)
    images = list(Int8Validator.from_run(run, None).iter_images(options.images))
    size_hw = compute_input_hw(*images[0].shape[:2], run.settings.input)
    size = f"{size_hw[1]}x{size_hw[0]}"
    export_options = {
        "`export`": {},
        "`export --int8`": {"int8": True},
        f"`export --size {size}`": {"size": size},
        f"`export --size {size} --int8`": {"size": size, "int8": True},
    }
    paths = {
        name: model_directory / f"{index}.onnx"
        for index, name in enumerate([YOLO_NAME, *export_options])
    }
    for name, path in paths.items():
        if name == YOLO_NAME and not path.exists():
            export_yolo(path, compute_padded_hw(*size_hw), len(run.record.classes))
        elif not path.exists():
            export(run_directory, out=path, **export_options[name])

    print(f"Images of {images[0].shape[1]}x{images[0].shape[0]}, resized to {size}.\n")
    print_row("Threads", "File", "MB", "Boxes per image", "ms", f"Over {YOLO_NAME}", heading=True)
    for thread_count in options.threads:
        torch.set_num_threads(thread_count)  # the sessions use torch's thread count
        cv2.setNumThreads(thread_count)
        models = {
            name: YoloSession(path) if name == YOLO_NAME else OnnxSession(str(path))
            for name, path in paths.items()
        }
        detectors = {
            name: partial(resize_and_detect, model, size_hw) for name, model in models.items()
        }
        mean_box_counts = {
            name: fmean(len(detect(image)) for image in images)
            for name, detect in detectors.items()
        }
        latencies_by_model: dict[str, list[float]] = {name: [] for name in paths}
        for _ in range(options.rounds):
            for name, detect in detectors.items():
                latencies_by_model[name].append(measure_latency_ms(detect, images))
        for name, latencies in latencies_by_model.items():
            cells = (
                f"{paths[name].stat().st_size / 1e6:.1f}",
                f"{mean_box_counts[name]:.1f}",
                format_median_range(latencies),
            )
            print_row(
                thread_count,
                name,
                *cells,
                ""
                if name == YOLO_NAME
                else format_ratios(latencies_by_model[YOLO_NAME], latencies),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", type=Path, help="default: `fast`, briefly trained on streets")
    parser.add_argument(
        "--keep", type=Path, help="a directory in which to keep and reuse the models"
    )
    parser.add_argument("--threads", type=int, nargs="*", default=[1, 2])
    parser.add_argument("--images", type=int, default=30)
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    if not find_spec("ultralytics"):
        print("This benchmark needs its baseline: pip install --no-deps ultralytics")
        return
    run, keep_directory = (path and path.absolute() for path in (options.run, options.keep))
    with use_temporary_directory() as working_directory:
        if not run:
            train_path = write_street_dataset(Path("train"), 64, SMALL_SIZE_WH)
            val_path = write_street_dataset(Path("val"), options.images, SMALL_SIZE_WH, seed=1)
            run = train("fast", train=train_path, val=val_path, overrides={"train.steps": 200}).run
        (model_directory := keep_directory or working_directory).mkdir(exist_ok=True)
        compare_exports(run, model_directory, options)


if __name__ == "__main__":
    main()
