"""Self-training: a teacher pseudo-labels target images for a student with feature dropout."""

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import dropout2d

from divalign_cli.detectors import Detector
from divalign_cli.errors import InputError
from divalign_cli.loading.batch import Batch
from divalign_cli.objectives.base import Losses, Objective
from divalign_cli.settings import ResolvedSettings

_CHANNEL_DROPOUT = 0.3


class SelfTrain(Objective):
    """The detector's losses on the labelled images, and on a teacher's pseudo-labels."""

    adapts = corrupts_target_images = requires_validation = True
    min_ema_fraction = 0.05  # the default teacher is the student's EMA

    def __init__(self, detector: Detector, settings: ResolvedSettings) -> None:
        super().__init__(detector, settings)
        if settings.model.has_masks:
            raise InputError(
                "self-train does not create pseudo-labels for masks. Use --method channel-align."
            )
        steps, self_train = settings.train.steps, settings.self_train
        if self_train.teacher:
            self.pseudo_label_steps = {0}
        else:
            self.first_target_step = max(round(self_train.start * steps), 1)
            labelling_steps = np.linspace(
                self.first_target_step, steps, self_train.rounds, endpoint=False
            )
            self.pseudo_label_steps = set(labelling_steps.astype(int).tolist())

    def forward(self, batch: Batch, progress: float) -> Losses:
        student, self_train = self.detector, self.settings.self_train
        source_losses = student.supervise(student.features(batch.pixels), batch.truth).losses
        target_loss = labels_per_image = torch.zeros((), device=student.device)
        if batch.unlabelled:
            image_batch, pseudo_labels = batch.unlabelled.pixels, batch.unlabelled.truth
            stages = student.run_backbone(image_batch)
            if self_train.hide:
                stages = {
                    stride: self._apply_feature_dropout(stage) for stride, stage in stages.items()
                }
            losses = student.supervise(
                student.run_neck(stages, image_batch.sizes_hw), pseudo_labels
            ).losses
            target_loss = torch.stack(list(losses.values())).sum()
            labels_per_image = labels_per_image + sum(
                len(annotations.labels) for annotations in pseudo_labels
            ) / len(pseudo_labels)
        return Losses(
            source_losses | {"target": self_train.weight * target_loss},
            {"labels_per_image": labels_per_image},
        )

    def _apply_feature_dropout(self, stage: Tensor) -> Tensor:
        """Zero random locations and channels, so that the student must rely on context."""
        random_values = torch.rand(len(stage), 1, *stage.shape[2:], device=stage.device)
        return dropout2d(stage, _CHANNEL_DROPOUT) * (random_values >= self.settings.self_train.hide)
