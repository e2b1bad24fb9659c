"""Domain classifiers and distances for aligning source and target feature maps, all in fp32."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from divalign_cli.structures.image_batch import ceil_divide

_VARIANCE_FLOOR_FRACTION = 0.01  # of the mean variance; limits the gain on weak channels
_VARIANCE_EPSILON = 1e-3  # the square root's derivative is infinite at 0
_SLOPE_GAIN = 20  # means differ by about 0.1, so slopes must reach tens in a short run


@dataclass(frozen=True)
class MaskedFeatureMap:
    """A feature map, with a mask of the locations that are not padding."""

    values: Tensor  # (B, C, H, W)
    valid_mask: Tensor  # (B, 1, H, W), 0 or 1

    @classmethod
    def from_padded(
        cls, values: Tensor, sizes_hw: Sequence[tuple[int, int]], stride: int
    ) -> MaskedFeatureMap:
        valid_mask = values.new_zeros((len(values), 1, *values.shape[2:]), dtype=torch.float32)
        for image_mask, (height, width) in zip(valid_mask, sizes_hw, strict=True):
            image_mask[:, : ceil_divide(height, stride), : ceil_divide(width, stride)] = 1
        return cls(values.float(), valid_mask)

    def compute_masked_mean(self, values: Tensor) -> Tensor:
        """Return the (B, C, 1, 1) spatial mean of `values` over each image's valid locations."""
        return (values * self.valid_mask).sum((2, 3), True) / self.valid_mask.sum((2, 3), True)

    def reverse_gradient(self, strength: float) -> MaskedFeatureMap:
        """Return the same values, with their gradient multiplied by `-strength`."""
        detached = self.values.detach()
        return MaskedFeatureMap(
            torch.add(detached, self.values - detached, alpha=-strength), self.valid_mask
        )


def standardize_domains(
    source: MaskedFeatureMap, target: MaskedFeatureMap
) -> tuple[MaskedFeatureMap, MaskedFeatureMap]:
    """Standardize each channel to mean 0 and variance 1 over both domains jointly.

    The difference between the domains is preserved. Loss weights then mean the same on any
    backbone, and the network cannot reduce a loss by shifting or scaling a channel.
    """
    midpoint = (
        source.compute_masked_mean(source.values).mean(0)
        + target.compute_masked_mean(target.values).mean(0)
    ) / 2
    source, target = (
        MaskedFeatureMap(domain.values - midpoint, domain.valid_mask) for domain in (source, target)
    )
    variance = torch.cat(
        [domain.compute_masked_mean(domain.values.square()) for domain in (source, target)]
    ).mean(0)
    # Detached, or the network would scale up a few channels to push the others below the floor.
    variance_floor = _VARIANCE_FLOOR_FRACTION * variance.mean().detach() + 1e-12
    scale = (variance + variance_floor).rsqrt()  # (C, 1, 1)
    source, target = (
        MaskedFeatureMap(domain.values * scale, domain.valid_mask) for domain in (source, target)
    )
    return source, target


def compute_channel_statistics_distance(
    source: MaskedFeatureMap, target: MaskedFeatureMap
) -> Tensor:
    """Return the squared differences in mean and standard deviation, averaged over channels.

    This measures how well an optimal classifier separates the domains from one standardized
    channel: for similar normal distributions, its cross-entropy decreases as these terms increase.
    """
    return (
        (_compute_channel_statistics(source) - _compute_channel_statistics(target))
        .square()
        .sum(0)
        .mean()
    )


def _compute_channel_statistics(features: MaskedFeatureMap) -> Tensor:
    """Return the (2, C, 1, 1) per-image mean and standard deviation, averaged over images."""
    mean = features.compute_masked_mean(features.values)
    std = (
        features.compute_masked_mean((features.values - mean).square()) + _VARIANCE_EPSILON
    ).sqrt()
    return torch.stack([mean, std]).mean(1)


class ChannelDomainClassifier(nn.Module):
    """Predicts a domain logit for each channel of each image, from that channel only."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.filters = nn.Conv2d(channels, channels, 3, padding=1, groups=channels, bias=False)
        with torch.no_grad():  # initialize near the identity, to start from the channel's mean
            self.filters.weight.mul_(0.3)[:, :, 1, 1] += 1
        self.slopes = nn.Parameter(torch.zeros(channels, 1, 1))

    def forward(
        self, source: MaskedFeatureMap, target: MaskedFeatureMap
    ) -> tuple[MaskedFeatureMap, MaskedFeatureMap]:
        """Return each domain's logits. Centering between the domains replaces a learned bias."""
        source_means, target_means = (
            domain.compute_masked_mean(self.filters(domain.values).relu())
            for domain in (source, target)
        )
        midpoint = (source_means.mean(0) + target_means.mean(0)) / 2
        source_logits, target_logits = (
            _SLOPE_GAIN * self.slopes * (means - midpoint) for means in (source_means, target_means)
        )
        return (
            MaskedFeatureMap.from_padded(source_logits, [(1, 1)] * len(source_logits), 1),
            MaskedFeatureMap.from_padded(target_logits, [(1, 1)] * len(target_logits), 1),
        )


class PixelDomainClassifier(nn.Module):
    """Predicts a domain logit per location, after three convolutions that each halve the width."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.layers = nn.Sequential()
        for _ in range(3):
            # With plain ReLUs, the few final channels become inactive and alignment stops.
            self.layers.extend(
                [nn.Conv2d(channels, channels // 2, 3, padding=1), nn.LeakyReLU(0.2)]
            )
            channels //= 2
        self.layers.append(nn.Conv2d(channels, 1, 1))

    def forward(self, features: MaskedFeatureMap) -> MaskedFeatureMap:
        return MaskedFeatureMap(self.layers(features.values), features.valid_mask)


def compute_domain_loss(
    source: MaskedFeatureMap, target: MaskedFeatureMap
) -> tuple[Tensor, Tensor]:
    """Return the binary cross-entropy and accuracy of domain logits; `target` is positive."""
    signed_logits = ((source, source.values), (target, -target.values))
    loss = torch.stack(
        [domain.compute_masked_mean(softplus(logits)).mean() for domain, logits in signed_logits]
    )
    # A logit of 0, as from an inactive channel, counts as an accuracy of 0.5.
    accuracy = torch.stack(
        [
            domain.compute_masked_mean(0.5 - logits.detach().sign() / 2).mean()
            for domain, logits in signed_logits
        ]
    )
    return loss.mean(), accuracy.mean()


def compute_gram_distance(
    source: MaskedFeatureMap, target: MaskedFeatureMap, decay: float
) -> Tensor:
    """Return the mean squared difference of the domains' Gram matrices.

    Entry (i, j) of the difference is multiplied by exp(-decay * |i - j| / C) before squaring.
    """
    difference = _compute_gram_matrix(source) - _compute_gram_matrix(target)  # (C, C)
    positions = torch.arange(len(difference), device=difference.device) / len(difference)
    return (difference * torch.exp(-decay * (positions[:, None] - positions).abs())).square().mean()


def _compute_gram_matrix(features: MaskedFeatureMap) -> Tensor:
    flat = (features.values * features.valid_mask).permute(0, 2, 3, 1).flatten(0, 2)  # (B*H*W, C)
    return flat.T @ flat / features.valid_mask.sum()
