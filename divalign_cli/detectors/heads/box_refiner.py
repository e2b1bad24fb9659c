"""A box refinement stage, for more accurate edges.

A dense head regresses all four sides from one location, which may be far from them. A correction
based on features sampled along the predicted box's edges is much easier to learn.
"""

import torch
from torch import Tensor, nn
from torch.nn.functional import grid_sample

# Sampling positions as fractions of the box size, densest at the edges.
_SAMPLING_POSITIONS = (-0.1, 0.03, 0.2, 0.5, 0.8, 0.97, 1.1)
_SAMPLED_CHANNELS, _HIDDEN_WIDTH, _ITERATION_COUNT = 32, 128, 2
# An edge moves by at most their product times the box size. Below 0.5, edges cannot cross.
_DELTA_SCALE, _MAX_DELTA = 0.1, 4.0


class BoxRefiner(nn.Module):
    """An MLP on features sampled across a box, which adjusts each edge and predicts the IoU."""

    grid: Tensor

    def __init__(self, channels: int, stride: int) -> None:
        super().__init__()
        self.stride = stride
        self.reduce = nn.Conv2d(channels, _SAMPLED_CHANNELS, 1)
        self.hidden = nn.Sequential(
            nn.Linear(_SAMPLED_CHANNELS * len(_SAMPLING_POSITIONS) ** 2, _HIDDEN_WIDTH),
            nn.LayerNorm(_HIDDEN_WIDTH),
            nn.GELU(),
            nn.Linear(_HIDDEN_WIDTH, _HIDDEN_WIDTH),
            nn.GELU(),
        )
        self.outputs = nn.Linear(_HIDDEN_WIDTH, 5)
        for weight in self.outputs.parameters():
            nn.init.zeros_(weight)
        self.register_buffer("grid", torch.tensor(_SAMPLING_POSITIONS), persistent=False)

    def forward(self, feature_map: Tensor, boxes_xyxy: Tensor) -> list[tuple[Tensor, Tensor]]:
        """Refine (B, N, 4) `boxes_xyxy` using the (B, C, H, W) `feature_map`.

        Return, for each iteration, the refined boxes and (B, N) logits of their predicted IoU.
        """
        features, iterations = self.reduce(feature_map).float(), []
        for _ in range(_ITERATION_COUNT):
            top_left, sizes_wh = boxes_xyxy[..., :2], boxes_xyxy[..., 2:] - boxes_xyxy[..., :2]
            x, y = (top_left[..., None] + sizes_wh[..., None] * self.grid).unbind(
                2
            )  # each (B, N, G)
            x, y = (
                x / (feature_map.shape[3] * self.stride / 2),
                y / (feature_map.shape[2] * self.stride / 2),
            )
            points = torch.stack(torch.broadcast_tensors(x[:, :, None], y[..., None]), -1) - 1
            sampled = grid_sample(features, points.flatten(2, 3), align_corners=False)
            outputs = self.outputs(self.hidden(sampled.transpose(1, 2).flatten(2))).float()
            offsets = (
                outputs[..., :4].clamp(-_MAX_DELTA, _MAX_DELTA)
                * _DELTA_SCALE
                * sizes_wh.repeat(1, 1, 2)
            )
            iterations.append((boxes_xyxy + offsets, outputs[..., 4]))
            boxes_xyxy = iterations[-1][0].detach()
        return iterations
