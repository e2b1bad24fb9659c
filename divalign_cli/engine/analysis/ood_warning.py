"""The warning that `predict` logs when its inputs are out of distribution."""

import logging
from collections.abc import Sequence
from pathlib import Path

from divalign_cli.engine.analysis.ood_scoring import (
    DOMAIN_SHIFT_FRACTION,
    IN_DISTRIBUTION_THRESHOLD,
    OOD_THRESHOLD,
)
from divalign_cli.engine.analysis.source_summary import SourceSummary
from divalign_cli.errors import InputError
from divalign_cli.runs import Run
from divalign_cli.runtime.shell import quote_shell_argument
from divalign_cli.structures import Detections

_MIN_UNFAMILIAR_COUNT = 3  # fewer can be false positives, whose rate is 5%
_log = logging.getLogger(__name__)


class OutOfDistributionCounter:
    """Counts out-of-distribution images during prediction, if `run` has a source summary."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.image_count = self.unfamiliar_count = self.ood_count = 0
        try:
            self._summary = SourceSummary.read_from_run(run)
        except InputError as error:  # prediction does not require the summary
            _log.warning("%s", error)
            self._summary = None

    @property
    def unfamiliar_fraction(self) -> float | None:
        return self.unfamiliar_count / self.image_count if self.image_count else None

    def count_image(self, detections: Detections) -> None:
        if self._summary and detections.embedding is not None:
            (distance,) = self._summary.ood_scorer.compute_distances(
                detections.embedding[None]
            ).tolist()
            self.image_count += 1
            self.unfamiliar_count += distance > IN_DISTRIBUTION_THRESHOLD
            self.ood_count += distance > OOD_THRESHOLD

    def warn_on_domain_shift(self, input_paths: Sequence[str | Path]) -> None:
        """Log a warning on domain shift, with an `audit` command for `input_paths`."""
        if (self.unfamiliar_fraction or 0) >= DOMAIN_SHIFT_FRACTION and (
            self.unfamiliar_count >= _MIN_UNFAMILIAR_COUNT or self.ood_count
        ):
            data = quote_shell_argument(input_paths[0]) if len(input_paths) == 1 else "DIRECTORY"
            _log.warning(
                f"{self.unfamiliar_count:,} of {self.image_count:,} images are unfamiliar: outside "
                f"the training distribution of {self.run.directory}. Its scores are not calibrated "
                "on them, and it may miss objects. To estimate its accuracy: "
                f"divalign audit {data} --run {quote_shell_argument(self.run.directory)}"
            )
