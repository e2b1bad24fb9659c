"""The result types of `export`."""

from dataclasses import dataclass
from pathlib import Path

from divalign_cli.metrics import DomainScores


@dataclass(frozen=True)
class ModelBenchmark:
    """An exported model's metrics on the validation set, its latency per image and its size."""

    scores: DomainScores
    latency_ms: float  # the median, in onnxruntime on this machine's CPU
    size_mb: float


@dataclass(frozen=True)
class QuantizationReport:
    """A comparison of an int8 model with the fp32 model that it was quantised from."""

    fp32: ModelBenchmark
    int8: ModelBenchmark
    image_count: int
    refitted_components: tuple[str, ...]  # "calibrator" and "thresholds", if refitted for int8

    @property
    def map50_drop(self) -> float:
        fp32_map50, int8_map50 = (
            benchmark.scores.get_value("map50") or 0 for benchmark in (self.fp32, self.int8)
        )
        return fp32_map50 - int8_map50


@dataclass(frozen=True)
class AccuracyComparison:
    """The mAP50 of `predict --scale fit` and of the fp32 model on a sample of validation images."""

    image_count: int
    torch_map50: float
    onnx_map50: float


@dataclass(frozen=True)
class ExportResult:
    """The ONNX file that `export` wrote, and the results of its checks."""

    path: Path
    metadata: dict[str, str]  # the metadata properties stored in the file
    verified_detection_count: int  # sample detections equal in onnxruntime and torch, in fp32
    int8: QuantizationReport | None = None
    accuracy: AccuracyComparison | None = None  # None if the validation set is unavailable
