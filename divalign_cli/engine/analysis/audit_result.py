"""The result of an audit, and its verdict."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any, Literal

from divalign_cli.engine.analysis.accuracy_estimation import MetricEstimate
from divalign_cli.engine.analysis.ood_scoring import DOMAIN_SHIFT_FRACTION
from divalign_cli.runtime.shell import quote_shell_argument

Verdict = Literal["familiar", "holds", "drops", "unknown"]

_MAP50_DROP_THRESHOLD = 0.05
_SUGGESTED_PICK_COUNT = 20


@dataclass(frozen=True)
class AuditResult:
    """The domain shift of unlabelled images from a run's training set, and estimated accuracy."""

    run: Path
    data: str  # the DATA argument
    images: int  # the number of sampled images
    available: int  # the number of images in `data`
    unfamiliar: float  # the fraction of out-of-distribution images
    distance: float  # the median embedding distance; above 1 is out of distribution
    map50: MetricEstimate
    precision: MetricEstimate  # at the score thresholds of `predict`
    recall: MetricEstimate
    val_map50: float | None  # measured on the run's validation set
    declined: str  # why there is no estimate of mAP50, or empty
    page: Path

    @property
    def verdict(self) -> Verdict:
        if self.map50.estimate is None or self.val_map50 is None:
            return "unknown"
        if self.map50.estimate < self.val_map50 - _MAP50_DROP_THRESHOLD:
            return "drops"
        return "holds" if self.unfamiliar >= DOMAIN_SHIFT_FRACTION else "familiar"

    @property
    def advice(self) -> str:
        """The message that explains `verdict` to the user."""
        return {
            "familiar": "These images are like the training images. Expect about the accuracy that "
            "the run has on val.",
            "holds": "Many of these images are unlike the training images, but the detector seems "
            "to cope. Its scores are not calibrated here, so check it on a few labelled images.",
            "drops": "Expect the detector to do worse here than on val. Label a few of these "
            "images, and fine-tune it.",
            "unknown": f"No estimate can be trusted: {self.declined} Only labels can tell how well "
            "the detector does here.",
        }[self.verdict]

    @property
    def next_command(self) -> str:
        arguments = f"{quote_shell_argument(self.data)} --run {quote_shell_argument(self.run)}"
        if self.verdict == "familiar":
            return f"divalign predict {arguments}"
        count = min(_SUGGESTED_PICK_COUNT, self.available)
        return f"divalign pick {arguments} --count {count} --out to-label"

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {
            "run": str(self.run),
            "page": str(self.page),
            "declined": self.declined or None,
            "verdict": self.verdict,
            "advice": self.advice,
            "next_command": self.next_command,
        }
