"""The tensor records that a detector produces: features, head outputs and detections."""

from dataclasses import dataclass

from torch import Tensor


@dataclass(frozen=True)
class Features:
    """Backbone and neck outputs. With V views of B images, view v is rows vB to (v+1)B."""

    stages: dict[int, Tensor]  # the backbone's feature maps by stride
    levels: list[Tensor]  # the heads' inputs, each (V*B, C, H/stride, W/stride), finest first
    sizes_hw: list[tuple[int, int]]  # unpadded size of each image

    def slice_batch(self, batch_slice: slice) -> Features:
        stages = {stride: stage[batch_slice] for stride, stage in self.stages.items()}
        return Features(
            stages, [level[batch_slice] for level in self.levels], self.sizes_hw[batch_slice]
        )


@dataclass(frozen=True)
class HeadOutputs:
    """A head's fp32 outputs at P locations: grid points or sampled regions."""

    logits: Tensor  # (..., P, K), or K + 1 with a background class
    boxes: Tensor  # (..., P, 4), or 4 (K + 1) with a box per class


@dataclass(frozen=True)
class Instances:
    """One image's detections in network input pixels, sorted by descending score."""

    boxes_xyxy: Tensor  # (N, 4)
    scores: Tensor  # (N,)
    labels: Tensor  # (N,), 0..K-1
    masks: Tensor | None = None  # (N, M, M), probabilities on a grid that spans each box
    embedding: Tensor | None = None  # (D,), of the whole image
