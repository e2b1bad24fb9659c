"""DivAlign (Danish et al., CVPR 2024): train on two views, and align their predictions."""

from divalign_cli.loading.batch import Batch
from divalign_cli.objectives.base import Losses, Objective, compute_ramp_weight
from divalign_cli.objectives.two_views import extract_two_view_features


class DivAlign(Objective):
    """The detector's losses on two views, with terms that align their classes and boxes."""

    views = 2

    def forward(self, batch: Batch, progress: float) -> Losses:
        align = self.settings.align
        features = extract_two_view_features(self.detector, batch, self.settings.views)
        supervised = self.detector.supervise(features, batch.truth)
        kl_loss, box_loss = self.detector.divergence(features, supervised, align)
        ramp_weight = compute_ramp_weight(progress, align.ramp)
        terms = {
            "align_class": ramp_weight * align.kl_weight * kl_loss,
            "align_box": ramp_weight * align.box_weight * box_loss,
        }
        return Losses(supervised.losses | terms)
