"""Measure the gain from a few target labels: select images, fine-tune, and evaluate.

    python -m benchmarks.few_labels runs/roads roads/night/test.json --seed 0 --rule picked

The target is a COCO file. The seed splits it into a candidate pool and a test split, by `group` if
its images have one, or else in contiguous segments, because adjacent files may be adjacent video
frames. The images selected from the pool get their ground-truth labels. Prints one line of JSON.
"""

import argparse
import json
import tempfile
import time
from pathlib import Path
from typing import Any

import numpy as np

from divalign_cli import evaluate, pick, train
from divalign_cli.runs import Run
from divalign_cli.settings import ResolvedSettings

SEGMENT_LENGTH = 10  # images


def split_pool_and_test(images: list[dict[str, Any]], seed: int) -> tuple[list[int], list[int]]:
    """Return the pool and test indices. Whole groups fill the pool to about half of the images."""
    groups = np.array(
        [str(image.get("group", index // SEGMENT_LENGTH)) for index, image in enumerate(images)]
    )
    group_names, group_sizes = np.unique(groups, return_counts=True)
    order = np.roll(
        np.random.default_rng(0).permutation(len(group_names)), seed * -(-len(group_names) // 3)
    )
    pool_group_count = np.abs(np.cumsum(group_sizes[order]) - len(images) / 2).argmin() + 1
    in_pool = np.isin(groups, group_names[order[:pool_group_count]])
    return np.flatnonzero(in_pool).tolist(), np.flatnonzero(~in_pool).tolist()


def write_subset(target: Path, document: dict[str, Any], indices: list[int], path: Path) -> Path:
    images = [document["images"][index] for index in sorted(indices)]
    images = [image | {"file_name": str(target.parent / image["file_name"])} for image in images]
    ids = {image["id"] for image in images}
    boxes = [box for box in document["annotations"] if box["image_id"] in ids]
    path.parent.mkdir()
    path.write_text(json.dumps(document | {"images": images, "annotations": boxes}))
    return path


def get_cpu_overrides(parent_settings: ResolvedSettings) -> dict[str, Any]:
    """Return overrides for the CPU recipe; a GPU defaults to more effort and no view cache."""
    cached_view_count = parent_settings.budget.most_versions
    return {
        "effort": parent_settings.effort,
        "views.bank": cached_view_count,
        "train.steps": "auto",
    }


def run_experiment(arguments: argparse.Namespace, directory: Path) -> dict[str, Any]:
    parent_run, target, device = Run(arguments.run), arguments.target.resolve(), arguments.device
    document = json.loads(target.read_text())
    pool_indices, test_indices = split_pool_and_test(document["images"], arguments.seed)
    test = {"test": write_subset(target, document, test_indices, directory / "test/test.json")}
    if arguments.rule == "picked":
        pool_path = write_subset(target, document, pool_indices, directory / "pool/pool.json")
        picked_paths = pick(
            pool_path,
            parent_run.directory,
            count=arguments.count,
            out=directory / "picked",
            device=device,
        ).picked
        picked_names = {Path(name).name for name in picked_paths}
        selected_indices = [
            index
            for index in pool_indices
            if Path(document["images"][index]["file_name"]).name in picked_names
        ]
    else:
        selected_indices = (
            np.random.default_rng(arguments.seed)
            .permutation(pool_indices)[: arguments.count]
            .tolist()
        )
    labelled_path = write_subset(
        target, document, selected_indices, directory / "target/labels.json"
    )

    data = parent_run.settings.data
    source, val = arguments.train or data.train, arguments.val or data.val
    parent_evaluation = evaluate(
        parent_run.directory, test=test | {"source": val}, bootstrap=0, device=device
    )
    overrides = get_cpu_overrides(parent_run.settings) | dict(
        assignment.split("=", 1) for assignment in arguments.set
    )
    start_time = time.perf_counter()
    fine_tuned = train(
        train=[source, labelled_path],
        val=val,
        start_from=parent_run.directory,
        seed=arguments.seed,
        overrides=overrides,
        out=directory / "tuned",
        device=device,
    )
    seconds = time.perf_counter() - start_time
    fine_tuned_evaluation = evaluate(fine_tuned.run, test=test, bootstrap=0, device=device)
    metrics_before, metrics_after = (
        parent_evaluation.to_json()["domains"],
        (fine_tuned.to_json()["domains"] | fine_tuned_evaluation.to_json()["domains"]),
    )
    assert fine_tuned.run
    return {
        "target": f"{target.parent.parent.name}/{target.parent.name}",
        "seed": arguments.seed,
        "rule": arguments.rule,
        "set": arguments.set,
        "images": {
            "pool": len(pool_indices),
            "test": len(test_indices),
            "labelled": len(selected_indices),
        },
        "boxes": len(json.loads(labelled_path.read_text())["annotations"]),
        "test_map50": [metrics_before["test"]["map50"], metrics_after["test"]["map50"]],
        "val_map50": [metrics_before["source"]["map50"], metrics_after["val"]["map50"]],
        "test_d-ece": [metrics_before["test"]["d-ece"], metrics_after["test"]["d-ece"]],
        "steps": Run(fine_tuned.run).settings.train.steps,
        "seconds": round(seconds, 1),
        "device": device,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run trained on the source domain with --val")
    parser.add_argument("target", type=Path)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rule", choices=["picked", "random"], default="picked")
    parser.add_argument("--count", type=int, default=20)
    parser.add_argument("--train", help="the run's training data, if it has moved")
    parser.add_argument("--val", help="the run's validation data, if it has moved")
    parser.add_argument("--set", action="append", default=[], metavar="KEY=VALUE")
    parser.add_argument("--device", default="auto")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        print(json.dumps(run_experiment(arguments, Path(directory))), flush=True)


if __name__ == "__main__":
    main()
