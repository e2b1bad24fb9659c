"""The script that each rank runs in test_processes.py. It saves its results to `RANK.pt`."""

import sys
from pathlib import Path

import torch
from tiny import METHODS, TINY_OVERRIDES, make_tiny_robust_overrides, make_tiny_settings

from divalign_cli import evaluate, train
from divalign_cli.datasets import load_dataset
from divalign_cli.engine.training import builders
from divalign_cli.engine.training.train_step import TrainStep
from divalign_cli.engine.training.trainer import Trainer, build_training_batches
from divalign_cli.runtime import distributed

FAMILY_BY_METHOD = dict(
    zip(METHODS, ["retinanet", "mask-rcnn", "faster-rcnn", "fcos", "fcos"], strict=True)
)


def compute_gradients(directory, **overrides):
    """Return the gradients of DivAlign's first step, on images that zoom to different sizes."""
    weight_overrides = {
        "model.pretrained": True,
        "model.backbone_weights": directory / "test_resnet.safetensors",
    }
    settings = make_tiny_settings(
        train__batch_size=4, input__zoom=2, align__ramp=0, **weight_overrides, **overrides
    )
    dataset = load_dataset(directory / "a/labels.json", "train")
    objective = builders.build_objective(settings, dataset, torch.device("cpu")).train()
    train_step = TrainStep(objective)
    train_step.accumulate_gradients(build_training_batches(objective, dataset, [])[0])
    return [weight.grad for weight in train_step.trainable_parameters]


def main(directory):
    results = {"gradients": compute_gradients(directory), "weights": {}}
    original_fit = Trainer.fit

    def fit_and_record_weights(trainer):
        original_fit(trainer)
        results["weights"][trainer.run.directory.name] = trainer.objective.state_dict()

    Trainer.fit = fit_and_record_weights
    data = {"train": directory / "a/labels.json", "val": directory / "b/labels.json"}
    for method, family in FAMILY_BY_METHOD.items():
        overrides = TINY_OVERRIDES | {
            "model.detector": family,
            "train.batch_size": 4,
            "train.micro_batch": 1,
        }
        adapts = method in ("channel-align", "self-train")
        unlabelled = [directory / "c/labels.json"] if adapts else []
        out = directory / method
        train(
            "small-fcos", **data, unlabelled=unlabelled, method=method, overrides=overrides, out=out
        )
    overrides = distributed.run_on_rank_zero(lambda: make_tiny_robust_overrides(directory)) | {
        "train.steps": 20
    }
    train(
        **data,
        unlabelled=[directory / "c/labels.json"],
        overrides=overrides,
        out=directory / "default",
    )
    results["scores"] = evaluate(
        directory / "run", test={"mixed": directory / "mixed.json"}
    ).to_json()
    torch.save(results, directory / f"{distributed.get_rank()}.pt")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
