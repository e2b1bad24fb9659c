"""The baseline: the detection losses on one view of each source image."""

from divalign_cli.loading.batch import Batch
from divalign_cli.objectives.base import Losses, Objective


class SourceOnly(Objective):
    """The detector's losses on the labelled images, and nothing else."""

    def forward(self, batch: Batch, progress: float) -> Losses:
        features = self.detector.features(batch.pixels)
        return Losses(self.detector.supervise(features, batch.truth).losses)
