"""Geometry for heads that predict the distances from each grid point to a box's four sides.

No tensor shape here depends on values, so nothing causes a host-device synchronization.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torchvision.models.detection.anchor_utils import AnchorGenerator


def build_point_anchor_generator(strides: Sequence[int]) -> AnchorGenerator:
    """Build a generator of one square anchor per point, whose side equals the stride."""
    return AnchorGenerator(tuple((stride,) for stride in strides), ((1.0,),) * len(strides))


@dataclass(frozen=True)
class AnchorPoints:
    """The centres of a grid's cells, over all pyramid levels."""

    centers_xy: Tensor  # (P, 2)
    strides: Tensor  # (P,)

    @classmethod
    def from_anchors(cls, anchors: Tensor) -> AnchorPoints:
        """Convert the (P, 4) `anchors` of a `build_point_anchor_generator` generator to points."""
        return cls((anchors[:, :2] + anchors[:, 2:]) / 2, anchors[:, 2] - anchors[:, 0])

    def encode_distances(self, boxes_xyxy: Tensor) -> Tensor:
        """Encode (..., P, 4) boxes as left, top, right and bottom distances, in strides."""
        top_left, bottom_right = boxes_xyxy[..., :2], boxes_xyxy[..., 2:]
        offsets = torch.cat([self.centers_xy - top_left, bottom_right - self.centers_xy], -1)
        return offsets / self.strides[:, None]

    def decode_boxes(self, distances: Tensor) -> Tensor:
        """Decode (..., P, 4) `distances` to boxes; the inverse of `encode_distances`."""
        offsets = distances * self.strides[:, None]
        return torch.cat(
            [self.centers_xy - offsets[..., :2], self.centers_xy + offsets[..., 2:]], -1
        )

    def compute_side_offsets(self, boxes_xyxy: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Return four (B, N, P) signed pixel distances to the sides of (B, N, 4) boxes.

        The order is left, top, right, bottom. A distance is negative beyond that side.
        """
        x, y = self.centers_xy.T.contiguous()
        left, top, right, bottom = boxes_xyxy[..., None].unbind(-2)
        return x - left, y - top, right - x, bottom - y

    def compute_min_side_offset(self, boxes_xyxy: Tensor) -> Tensor:
        """Return the (B, N, P) pixel distances to each box's nearest side; negative outside."""
        left, top, right, bottom = self.compute_side_offsets(boxes_xyxy)
        return left.minimum(right).minimum(top.minimum(bottom))

    def is_inside_any_box(self, boxes_xyxy: Tensor) -> Tensor:
        """Return a (B, P) mask of the points that lie inside any of the (B, N, 4) boxes."""
        return self.compute_min_side_offset(boxes_xyxy).amax(1) > 0


def compute_intersection_and_union(
    first_distances: Sequence[Tensor], second_distances: Sequence[Tensor]
) -> tuple[Tensor, Tensor]:
    """Return the intersection and union areas of two boxes, each as 4 distances from one point."""
    left, top, right, bottom = map(torch.minimum, first_distances, second_distances, strict=True)
    intersection = (left + right).clamp(min=0) * (top + bottom).clamp(min=0)
    return intersection, _compute_area(first_distances) + _compute_area(
        second_distances
    ) - intersection + 1e-7


def compute_giou_loss(predicted_distances: Tensor, target_distances: Tensor) -> Tensor:
    """Return 1 - GIoU of (..., 4) distances. torchvision's version synchronizes with the GPU."""
    predicted, target = predicted_distances.unbind(-1), target_distances.unbind(-1)
    intersection, union = compute_intersection_and_union(predicted, target)
    enclosing_area = _compute_area(list(map(torch.maximum, predicted, target, strict=True))) + 1e-7
    return 2 - intersection / union - union / enclosing_area


def _compute_area(sides: Sequence[Tensor]) -> Tensor:
    return (sides[0] + sides[2]) * (sides[1] + sides[3])
