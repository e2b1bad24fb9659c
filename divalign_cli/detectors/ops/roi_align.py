"""Multi-scale RoIAlign with explicit strides, in fp32."""

import math
from collections.abc import Sequence
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import embedding_bag
from torchvision.ops import MultiScaleRoIAlign
from torchvision.ops.poolers import LevelMapper

from divalign_cli.detectors.outputs import Features


class RoiPooler(nn.Module):
    """Pools each region to a fixed grid, from the pyramid level assigned to its size."""

    def __init__(self, strides: Sequence[int], output_size: int) -> None:
        super().__init__()
        self.align = MultiScaleRoIAlign(
            [str(stride) for stride in strides], output_size, sampling_ratio=2
        )
        # If unset, torchvision infers both from the first batch.
        self.align.scales = [1 / stride for stride in strides]
        self.align.map_levels = LevelMapper(int(math.log2(strides[0])), int(math.log2(strides[-1])))

    def forward(self, features: Features, boxes_xyxy: list[Tensor]) -> Tensor:
        """Return (R, C, size, size) fp32 features; RoIAlign needs maps and boxes in one dtype."""
        named_levels = zip(self.align.featmap_names, features.levels, strict=False)
        feature_maps = {name: level.float() for name, level in named_levels}
        if features.levels[0].is_cpu:
            return self._pool_with_embedding_bag(list(feature_maps.values()), boxes_xyxy)
        return self.align(feature_maps, boxes_xyxy, features.sizes_hw)

    def _pool_with_embedding_bag(
        self, feature_maps: list[Tensor], boxes_xyxy: list[Tensor]
    ) -> Tensor:
        """Compute RoIAlign as weighted sums of feature vectors.

        torchvision's CPU kernel is single-threaded and processes one channel at a time.
        """
        size, boxes = self.align.output_size[0], torch.cat(boxes_xyxy)
        image_indices = torch.repeat_interleave(
            torch.tensor([len(image_boxes) for image_boxes in boxes_xyxy])
        )
        level_indices = self.align.map_levels(boxes_xyxy).clamp(
            0, len(feature_maps) - 1
        )  # arbitrary for NaN boxes
        flat_features = [
            level.permute(0, 2, 3, 1).flatten(0, 2) for level in feature_maps
        ]  # (B*H*W, C) each
        level_offsets = torch.tensor([0, *accumulate(map(len, flat_features))])[level_indices]
        heights, widths = torch.tensor([level.shape[2:] for level in feature_maps])[level_indices].T
        left, top, right, bottom = boxes.T * torch.tensor(self.align.scales)[level_indices]
        rows, row_weights = _compute_bilinear_taps(top, bottom, heights, size)
        columns, column_weights = _compute_bilinear_taps(left, right, widths, size)
        rows = (level_offsets + image_indices * heights * widths)[:, None, None] + rows * widths[
            :, None, None
        ]
        weights = row_weights[:, :, None, :, None] * column_weights[:, None, :, None, :]
        indices = rows[:, :, None, :, None] + columns[:, None, :, None, :]
        pooled = _WeightedSums.apply(
            torch.cat(flat_features), indices.view(-1, 16), weights.view(-1, 16)
        )
        return pooled.view(len(boxes), size, size, feature_maps[0].shape[1]).permute(0, 3, 1, 2)


class _WeightedSums(torch.autograd.Function):
    """`embedding_bag` with a backward pass that also uses it: several times faster than stock."""

    @staticmethod
    def forward(ctx: Any, table: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        ctx.save_for_backward(indices, weights)
        ctx.length = len(table)
        return embedding_bag(indices, table, mode="sum", per_sample_weights=weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        indices, weights = ctx.saved_tensors
        order = indices.flatten().argsort(stable=True)
        counts = indices.flatten().bincount(minlength=ctx.length)
        table_gradient = embedding_bag(
            order // indices.shape[1],
            gradients[0].contiguous(),
            counts.cumsum(0) - counts,
            mode="sum",
            per_sample_weights=weights.take(order),
        )
        return table_gradient, None, None


def _compute_bilinear_taps(
    start: Tensor, end: Tensor, lengths: Tensor, bin_count: int
) -> tuple[Tensor, Tensor]:
    """Return (R, bin_count, 4) cell indices and weights on one axis: 2 samples x 2 taps per bin."""
    fractions = (torch.arange(2 * bin_count) + 0.5) / (2 * bin_count)
    samples = start[:, None] + fractions * (end - start).clamp(min=1)[:, None]
    last_index = lengths[:, None] - 1
    valid_mask = (samples >= -1) & (samples <= last_index + 1)
    samples = samples.nan_to_num().clamp(min=0).minimum(last_index)
    floor_indices = samples.long()
    cell_indices = torch.stack([floor_indices, (floor_indices + 1).minimum(last_index)], -1)
    weights = (
        torch.stack([1 - (samples - floor_indices), samples - floor_indices], -1)
        * valid_mask[..., None]
        / 2
    )
    return cell_indices.view(-1, bin_count, 4), weights.view(-1, bin_count, 4)
