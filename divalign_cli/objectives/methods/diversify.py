"""DivAlign without its alignment terms: the detection losses on a clean and a corrupted view."""

from divalign_cli.loading.batch import Batch
from divalign_cli.objectives.base import Losses, Objective
from divalign_cli.objectives.two_views import extract_two_view_features


class Diversify(Objective):
    """The detector's losses on a clean and a corrupted view of each image."""

    views = 2

    def forward(self, batch: Batch, progress: float) -> Losses:
        features = extract_two_view_features(self.detector, batch, self.settings.views)
        return Losses(self.detector.supervise(features, batch.truth).losses)
