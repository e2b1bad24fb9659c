"""Measure which augmentations the default selects, and its accuracy where classes conflict.

    python -m benchmarks.augmentation_selection decisions [TRAIN.json ...]
    python -m benchmarks.augmentation_selection accuracy hue [--data TRAIN.json VAL.json]

`decisions` prints the selection for drawn datasets, and for each given one as it is and with half
of its images relabelled by each transform. `accuracy` trains on drawn or relabelled data with the
automatic settings, the right manual ones, and fixed ones that apply every augmentation.
"""

import argparse
import tempfile
import time
from pathlib import Path

from benchmarks.common import print_row, use_temporary_directory
from divalign_cli import train
from divalign_cli.datasets import load_dataset
from divalign_cli.engine.training.augmentation.selection import select_augmentations
from tests import augmentation_data
from tests.augmentation_data import write_drawn_dataset, write_relabelled_dataset
from tests.tiny import FIXED_AUGMENTATIONS

DRAWN_DATASETS = {
    "hue": (augmentation_data.draw_coloured_disc, 3),
    "mirror": (augmentation_data.draw_arrow, 2),
    "polarity": (augmentation_data.draw_dark_or_bright_disc, 2),
    "traffic-lights": (augmentation_data.draw_traffic_light, 3),
    "chiral-shapes": (augmentation_data.draw_chiral_shape, 2),
    "board-defects": (augmentation_data.draw_board_defect, 6),
    "characters": (augmentation_data.draw_character, 34),
    "polygons": (augmentation_data.draw_polygon, 4),
}
MANUAL_SETTINGS = {
    "hue": {"views.colour_jitter": 0.0, "views.invert": 0.0},
    "mirror": {"input.flip": False},
    "polarity": {"views.invert": 0.0},
}
VARIANTS = ("auto", "manual", "fixed")


def write_named_drawn_dataset(directory: Path, name: str, image_count: int, seed: int = 0) -> Path:
    draw_object, class_count = DRAWN_DATASETS[name]
    classes = [f"class-{label}" for label in range(class_count)]
    return write_drawn_dataset(directory, draw_object, classes, image_count, seed)


def print_decision(name: str, path: Path) -> None:
    dataset = load_dataset(path, "train")
    start_time = time.process_time()
    values = select_augmentations(dataset, (), {})
    seconds = time.process_time() - start_time
    changes = [
        f"{key}={value}"
        for key, value in values.items()
        if value != FIXED_AUGMENTATIONS[key] and key != "views.corruptions"
    ]
    print_row(name, ", ".join(changes) or "none", f"{seconds:.1f}")


def print_decisions(sources: list[Path]) -> None:
    print_row("Data", "Differences from the fixed settings", "CPU seconds", heading=True)
    for name in DRAWN_DATASETS:
        print_decision(f"drawn {name}", write_named_drawn_dataset(Path(name), name, 100))
    for source in sources:
        name = source.parent.name
        print_decision(name, source)
        for transform_name in MANUAL_SETTINGS:
            with tempfile.TemporaryDirectory() as directory:
                path = write_relabelled_dataset(
                    Path(directory, "data"), load_dataset(source, "train"), transform_name
                )
                print_decision(f"{name}, relabelled by {transform_name}", path)


def print_accuracy(arguments: argparse.Namespace, sources: list[Path]) -> None:
    name = arguments.transform
    if sources:
        train_path = write_relabelled_dataset(
            Path("train"), load_dataset(sources[0], "train"), name
        )
        val_path = write_relabelled_dataset(Path("val"), load_dataset(sources[1], "val"), name)
    else:
        train_path = write_named_drawn_dataset(Path("train"), name, 100)
        val_path = write_named_drawn_dataset(Path("val"), name, 50, seed=1)
    overrides_by_variant = {
        "auto": {},
        "manual": FIXED_AUGMENTATIONS | MANUAL_SETTINGS[name],
        "fixed": FIXED_AUGMENTATIONS,
    }
    print_row("Settings", "val mAP50", "CPU seconds", heading=True)
    for variant in arguments.variants:
        start_time = time.process_time()
        evaluation = train(
            train=train_path,
            val=val_path,
            effort=arguments.effort,
            seed=arguments.seed,
            overrides=overrides_by_variant[variant] | {"train.steps": arguments.steps},
        )
        map50 = evaluation.to_json()["domains"]["val"]["map50"]
        print_row(variant, f"{100 * map50:.1f}", f"{time.process_time() - start_time:.0f}")


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    commands = parser.add_subparsers(dest="command", required=True)
    commands.add_parser("decisions").add_argument("data", nargs="*", type=Path)
    accuracy = commands.add_parser("accuracy")
    accuracy.add_argument("transform", choices=MANUAL_SETTINGS)
    accuracy.add_argument("--data", nargs=2, type=Path, default=[], metavar=("TRAIN", "VAL"))
    accuracy.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    accuracy.add_argument("--effort", default="quick")
    accuracy.add_argument("--steps", default="auto")
    accuracy.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    sources = [path.resolve() for path in arguments.data]
    with use_temporary_directory():
        if arguments.command == "decisions":
            print_decisions(sources)
        else:
            print_accuracy(arguments, sources)


if __name__ == "__main__":
    main()
