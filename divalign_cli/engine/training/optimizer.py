"""Build the optimisers and compute the learning rate schedule."""

import math
from collections import defaultdict
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from divalign_cli.engine.training.muon import Muon
from divalign_cli.objectives import Objective
from divalign_cli.settings import ResolvedTrainSettings

_MUON_MIN_DIMENSION = 32  # smaller matrices (output layers, depthwise filters) use AdamW
_TRAPEZOID_DECAY_FRACTION = 0.6  # of `train.steps`
_TYPICAL_WEIGHT_STD = 0.05


def build_optimizers(
    objective: Objective, train_settings: ResolvedTrainSettings
) -> list[torch.optim.Optimizer]:
    """Build optimisers that partition the trainable parameters. Each group stores its `peak_lr`."""
    backbone = objective.detector.backbone
    lr_multipliers = backbone.get_lr_multipliers(
        train_settings.backbone_lr_factor, train_settings.detail_lr_factor
    )
    weights_by_lr_and_decay: dict[tuple[float, float], list[Tensor]] = defaultdict(list)
    muon_groups = []
    for name, weight in objective.named_parameters():
        if not weight.requires_grad:
            continue
        lr = train_settings.lr * lr_multipliers.get(weight, 1)
        lr *= train_settings.bias_lr_factor if name.endswith(".bias") else 1
        if train_settings.optimizer == "muon" and _is_muon_parameter(weight):
            # Batch norm makes the scale of pretrained weights arbitrary, so updates follow it.
            scale = weight.std().item() / _TYPICAL_WEIGHT_STD if weight in lr_multipliers else 1.0
            muon_groups.append(
                _build_param_group([weight], lr, train_settings.weight_decay) | {"scale": scale}
            )
        else:
            weights_by_lr_and_decay[
                lr, train_settings.weight_decay if weight.ndim > 1 else 0.0
            ].append(weight)
    groups = [
        _build_param_group(weights, *lr_and_decay)
        for lr_and_decay, weights in weights_by_lr_and_decay.items()
    ]
    if train_settings.optimizer == "sgd":
        sgd = torch.optim.SGD(groups, momentum=0.9, fused=True)
        # Fused SGD would read uninitialised momentum buffers if fp16 skipped its first step.
        for parameter in chain(*weights_by_lr_and_decay.values()):
            sgd.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
        return [sgd]
    adamw = torch.optim.AdamW(groups, betas=(0.9, 0.99), fused=True)
    bf16 = objective.detector.precision == torch.bfloat16
    return (
        [adamw, Muon(muon_groups, torch.bfloat16 if bf16 else torch.float32)]
        if muon_groups
        else [adamw]
    )


def _is_muon_parameter(weight: Tensor) -> bool:
    return weight.ndim > 1 and min(weight.shape[:2]) >= _MUON_MIN_DIMENSION


def _build_param_group(weights: list[Tensor], lr: float, weight_decay: float) -> dict[str, Any]:
    return {"params": weights, "lr": lr, "peak_lr": lr, "weight_decay": weight_decay}


def compute_lr_factor(step: int, train_settings: ResolvedTrainSettings) -> float:
    """Return the multiplier of the peak learning rate at the zero-based `step`."""
    progress = step / train_settings.steps
    if train_settings.schedule == "cosine":
        decay = (1 + math.cos(math.pi * progress)) / 2
    elif train_settings.schedule == "trapezoid":
        decay = min((1 - progress) / _TRAPEZOID_DECAY_FRACTION, 1)
    else:
        decay = 0.1 ** sum(
            step >= round(fraction * train_settings.steps) for fraction in train_settings.drops
        )
    warmup_progress = min((step + 1) / max(train_settings.warmup * train_settings.steps, 1), 1)
    return (
        train_settings.lr_factor
        * decay
        * (train_settings.warmup_from + (1 - train_settings.warmup_from) * warmup_progress)
    )
