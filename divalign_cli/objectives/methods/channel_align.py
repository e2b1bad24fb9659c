"""Channel-wise Alignment: align the features of unlabelled target images with the source's.

The paper's equations for the self channel-wise classifier and for the decay were not available,
so both are reconstructed from its text. docs/methods.md lists the assumptions.
"""

import torch
from torch import Tensor, nn

from divalign_cli.detectors import Detector
from divalign_cli.detectors.outputs import Features
from divalign_cli.errors import InputError
from divalign_cli.loading.batch import Batch
from divalign_cli.objectives.base import Losses, Objective, compute_ramp_weight
from divalign_cli.objectives.domain_alignment import (
    ChannelDomainClassifier,
    MaskedFeatureMap,
    PixelDomainClassifier,
    compute_channel_statistics_distance,
    compute_domain_loss,
    compute_gram_distance,
    standardize_domains,
)
from divalign_cli.settings import ResolvedSettings
from divalign_cli.structures.image_batch import ImageBatch

# The default strides of the closed-form classifier (`adapt.sca_classifier = "solved"`). A finer
# stage is a single convolution, which cannot compensate for a contrast shift. A coarser stage has
# so few locations that the loss is most easily minimized by zeroing its channels.
_CLOSED_FORM_STRIDES = (4, 8, 16)


class ChannelAlign(Objective):
    """The detection losses, plus three terms that align the features of two domains.

    The terms are `sca` (self channel-wise alignment), `cca` (cross channel-wise alignment, by Gram
    matrices) and `rdc` (a domain classifier at each location of the neck's outputs).
    """

    adapts = True
    frozen_stride = 0  # the first layers must adapt to compensate for a contrast shift

    def __init__(self, detector: Detector, settings: ResolvedSettings) -> None:
        super().__init__(detector, settings)
        adapt, backbone = settings.adapt, detector.backbone
        trainable_channels = backbone.get_trainable_channels()
        is_learned = adapt.sca_classifier == "learnt"
        default_strides = [
            stride for stride in trainable_channels if is_learned or stride in _CLOSED_FORM_STRIDES
        ]
        self.strides = sorted(set(adapt.sca_strides or default_strides or trainable_channels))
        if not trainable_channels or not set(self.strides) <= set(trainable_channels):
            raise InputError(
                "channel-align can only align trainable stages, which have the strides "
                f"{list(trainable_channels)}. Use --preset small-fcos, lower model.frozen_stride, "
                "or choose adapt.sca_strides among these."
            )
        classifier_strides = self.strides if is_learned and adapt.sca_weight else []
        self.sca = nn.ModuleDict(
            {
                str(stride): ChannelDomainClassifier(trainable_channels[stride])
                for stride in classifier_strides
            }
        )
        self.rdc = PixelDomainClassifier(detector.neck.channels) if adapt.rdc_weight else None

    def forward(self, batch: Batch, progress: float) -> Losses:
        assert batch.target is not None
        adapt = self.settings.adapt
        source, source_maps = self._extract_features(batch.pixels)
        target, target_maps = self._extract_features(batch.target)
        terms, measures = self.detector.supervise(source, batch.truth).losses, {}
        ramp_weight = compute_ramp_weight(progress, adapt.ramp)
        reversal_strength = adapt.reversal * ramp_weight

        stages = {
            stride: _mask_and_standardize(
                source, target, source_maps[stride], target_maps[stride], stride
            )
            for stride in self.strides
        }
        for stride, domain_pair in stages.items() if adapt.sca_weight else ():
            if self.sca:
                logits = self.sca[str(stride)](
                    *(domain.reverse_gradient(reversal_strength) for domain in domain_pair)
                )
                loss, measures[f"sca_{stride}_accuracy"] = compute_domain_loss(*logits)
            else:
                distance = compute_channel_statistics_distance(*domain_pair)
                loss = reversal_strength * distance
                measures[f"sca_{stride}_gap"] = distance.detach()
            terms["sca"] = terms.get("sca", 0) + adapt.sca_weight * loss
        if adapt.cca_weight:
            distance = compute_gram_distance(*stages[self.strides[-1]], adapt.cca_decay)
            terms["cca"] = ramp_weight * adapt.cca_weight * distance
        if self.rdc:
            levels = zip(source.levels, target.levels, self.detector.neck.strides, strict=True)
            level_results = [
                compute_domain_loss(
                    *(
                        self.rdc(domain.reverse_gradient(reversal_strength))
                        for domain in _mask_and_standardize(source, target, *level)
                    )
                )
                for level in levels
            ]
            loss, accuracy = (
                torch.stack(values).mean() for values in zip(*level_results, strict=True)
            )
            terms["rdc"], measures["rdc_accuracy"] = adapt.rdc_weight * loss, accuracy
        return Losses(terms, measures)

    def _extract_features(self, image_batch: ImageBatch) -> tuple[Features, dict[int, Tensor]]:
        """Return the features, and each trainable stage's output before any fusion of branches."""
        stage_maps: dict[int, Tensor] = {}
        features = self.detector.features(image_batch, stage_maps.setdefault)
        return features, features.stages | stage_maps


def _mask_and_standardize(
    source: Features, target: Features, source_map: Tensor, target_map: Tensor, stride: int
) -> tuple[MaskedFeatureMap, MaskedFeatureMap]:
    return standardize_domains(
        MaskedFeatureMap.from_padded(source_map, source.sizes_hw, stride),
        MaskedFeatureMap.from_padded(target_map, target.sizes_hw, stride),
    )
