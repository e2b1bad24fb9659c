"""Image embeddings, pooled from the backbone feature maps of the detection forward pass."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d, normalize

from divalign_cli.detectors.outputs import Features
from divalign_cli.structures.image_batch import ceil_divide

_MAX_CHANNELS_PER_STAGE = 256  # more channels are averaged in groups


def compute_image_embeddings(features: Features) -> Tensor:
    """Return (B, D) L2-normalised embeddings: each backbone stage's mean, excluding padding."""
    stage_embeddings = []
    for stride, stage in sorted(features.stages.items()):
        means = [
            feature_map[:, : ceil_divide(height, stride), : ceil_divide(width, stride)].mean(
                (1, 2), dtype=torch.float32
            )
            for feature_map, (height, width) in zip(stage, features.sizes_hw, strict=True)
        ]
        pooled = avg_pool1d(
            torch.stack(means), ceil_divide(stage.shape[1], _MAX_CHANNELS_PER_STAGE), ceil_mode=True
        )
        stage_embeddings.append(normalize(pooled))
    return normalize(torch.cat(stage_embeddings, 1))
