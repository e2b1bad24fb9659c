"""One optimiser step, with gradient accumulation, loss scaling and DistributedDataParallel."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from divalign_cli.engine.training.optimizer import build_optimizers, compute_lr_factor
from divalign_cli.errors import InputError
from divalign_cli.loading.batch import Batch
from divalign_cli.objectives import Objective
from divalign_cli.runtime import distributed


class TrainStep:
    """Runs optimiser steps on an objective, and holds the state that a checkpoint saves."""

    def __init__(self, objective: Objective) -> None:
        self.objective, self.settings = objective, objective.settings.train
        self.device = objective.detector.device
        self.optimizers = build_optimizers(objective, self.settings)
        self.trainable_parameters = [
            weight for weight in objective.parameters() if weight.requires_grad
        ]
        self.frozen_parameters = [
            weight for weight in objective.detector.parameters() if not weight.requires_grad
        ]
        # Loss scaling prevents fp16 underflow. A step whose scaled gradients overflow is skipped.
        fp16 = objective.detector.precision == torch.float16
        self.grad_scaler = torch.amp.GradScaler(self.device.type, enabled=fp16)
        self.parallel_objective: nn.Module = objective
        if distributed.get_world_size() > 1:
            distributed.init_distributed()
            self.parallel_objective = DistributedDataParallel(objective)
        self.completed_steps = 0
        self.logged_names: tuple[list[str], list[str]] = ([], [])  # loss terms, measures

    def state_dict(self) -> dict[str, Any]:
        """Return the checkpoint state. Data order and RNG state derive from the seed and step."""
        frozen, state = set(self.frozen_parameters), self.objective.state_dict(keep_vars=True)
        return {
            "step": self.completed_steps,
            "objective": {
                name: value.detach() for name, value in state.items() if value not in frozen
            },
            "frozen": self._compute_frozen_norms(),
            "optimizers": [optimizer.state_dict() for optimizer in self.optimizers],
            "scaler": self.grad_scaler.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not torch.allclose(state["frozen"], self._compute_frozen_norms(), rtol=1e-4):
            raise InputError(
                "The pretrained weights differ from those that this run started with. Pass the "
                "same model.backbone_weights, or train a new run with another --out."
            )
        self.completed_steps = state["step"]
        current_state = self.objective.state_dict()
        self.objective.load_state_dict(
            {key: state["objective"].get(key, current_state[key]) for key in current_state}
        )
        for optimizer, optimizer_state in zip(self.optimizers, state["optimizers"], strict=True):
            optimizer.load_state_dict(optimizer_state)
            _match_memory_layouts(optimizer)
        if state["scaler"]:  # empty, unless the run was in fp16
            self.grad_scaler.load_state_dict(state["scaler"])

    def _compute_frozen_norms(self) -> Tensor:
        """Return the norm of each frozen parameter, which identifies the pretrained weights.

        A hash would not match across machines, where resampled patch weights differ in rounding.
        """
        return torch.tensor([weight.norm().item() for weight in self.frozen_parameters])

    def run(self, micro_batches: list[Batch]) -> Tensor:
        """Run one step. Returns the loss terms, measures and gradient norm, on the device."""
        return self.apply_gradients(self.accumulate_gradients(micro_batches))

    def apply_gradients(self, loss_values: Tensor) -> Tensor:
        """Update the weights, and return `loss_values` with the gradient norm appended."""
        for optimizer in self.optimizers:
            self.grad_scaler.unscale_(optimizer)
        gradient_norm = torch.nn.utils.get_total_norm(
            [weight.grad for weight in self.trainable_parameters if weight.grad is not None]
        )
        if self.settings.clip_norm:
            torch.nn.utils.clip_grads_with_norm_(
                self.trainable_parameters, self.settings.clip_norm, gradient_norm
            )
        overflowed = False
        if self.grad_scaler.is_enabled():  # overflows are expected while the loss scale adapts
            # GradScaler checks each optimiser separately, but clipping propagates NaN to both.
            overflowed = len(self.optimizers) > 1 and not gradient_norm.isfinite()
            gradient_norm = gradient_norm.nan_to_num(0, 0)
        lr_factor = compute_lr_factor(self.completed_steps, self.settings)
        for optimizer in self.optimizers:
            for group in optimizer.param_groups:
                group["lr"] = group["peak_lr"] * lr_factor
            if not overflowed:
                self.grad_scaler.step(optimizer)
            optimizer.zero_grad()
        self.grad_scaler.update()
        self.completed_steps += 1
        return torch.cat([loss_values, gradient_norm[None]])

    def accumulate_gradients(self, micro_batches: list[Batch]) -> Tensor:
        """Accumulate the gradients of `micro_batches`, and return the mean terms and measures.

        Ranks synchronise gradients once, on the last micro-batch.
        """
        image_count, weighted_values = sum(batch.image_count for batch in micro_batches), []
        for batch in micro_batches:
            skips_sync = (
                batch is not micro_batches[-1] and self.parallel_objective is not self.objective
            )
            with self.parallel_objective.no_sync() if skips_sync else nullcontext():  # type: ignore[operator]
                losses = self.parallel_objective(
                    batch.to(self.device), self.completed_steps / self.settings.steps
                )
                values = torch.stack([*losses.terms.values(), *losses.measures.values()])
                values = values * (batch.image_count / image_count)
                self.grad_scaler.scale(values[: len(losses.terms)].sum()).backward()
            weighted_values.append(values.detach())
        self.logged_names = list(losses.terms), list(losses.measures)
        return torch.stack(weighted_values).sum(0)

    def broadcast_buffers(self) -> None:
        """Copy rank 0's buffers to all ranks, since trainable batch norm statistics diverge."""
        if distributed.get_world_size() > 1:
            for buffer in self.objective.buffers():
                distributed.init_distributed().broadcast(buffer, 0)


def _match_memory_layouts(optimizer: torch.optim.Optimizer) -> None:
    """Give each optimiser state tensor the memory layout of its parameter.

    Fused optimisers assume equal strides. The layout depends on the device and the precision, which
    a resumed run may change.
    """
    for weight, state in optimizer.state.items():
        for name, moment in state.items():
            if moment.shape == weight.shape:
                state[name] = torch.empty_like(weight).copy_(moment)
