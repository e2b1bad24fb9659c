"""The result of distillation: the metrics, latency and size of the teacher and the student."""

from dataclasses import dataclass
from typing import Any

from divalign_cli.engine.evaluation.result import Evaluation


@dataclass(frozen=True)
class ModelProfile:
    """A run's metrics, inference latency and weights size."""

    evaluation: Evaluation
    milliseconds: float  # latency from an array to boxes, at batch size 1 on this machine
    megabytes: float  # size of the weights file

    def to_json(self) -> dict[str, Any]:
        costs = {"milliseconds": self.milliseconds, "megabytes": self.megabytes}
        return self.evaluation.to_json() | costs


@dataclass(frozen=True)
class DistillationResult:
    """The return value of `distill`."""

    teacher: ModelProfile
    student: ModelProfile

    def to_json(self) -> dict[str, Any]:
        teacher, student = self.teacher.to_json(), self.student.to_json()
        return {"run": student["run"], "teacher": teacher, "student": student}
