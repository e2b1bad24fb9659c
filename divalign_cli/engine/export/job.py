"""The export pipeline: trace a run's detector, verify it, optionally quantise it, and write it."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from divalign_cli.datasets import Dataset
from divalign_cli.engine.export.accuracy_check import AccuracyCheck
from divalign_cli.engine.export.graph import (
    append_postprocessing,
    build_dynamic_model,
    build_static_model,
)
from divalign_cli.engine.export.int8_validation import Int8Validator
from divalign_cli.engine.export.letterbox import StaticGeometry
from divalign_cli.engine.export.metadata import build_model_metadata
from divalign_cli.engine.export.parity_check import TorchReference
from divalign_cli.engine.export.quantization import quantize_model
from divalign_cli.engine.export.result import ExportResult, ModelBenchmark, QuantizationReport
from divalign_cli.engine.export.session import OnnxSession
from divalign_cli.engine.inference.postprocessing import MinScores, PostProcessor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.inference.torch_detector import TorchDetector
from divalign_cli.engine.weights import load_detector
from divalign_cli.runs import Run
from divalign_cli.runtime.files import write_atomically

_QUANTIZATION_IMAGE_COUNT = 32  # images used to calibrate the int8 activation ranges
_MAP50_DROP_WARNING_THRESHOLD = 0.03
_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class ExportJob:
    """The options of one export. With `int8_validator`, the model is quantised to int8."""

    run: Run
    threshold: MinScores
    raw: bool
    agnostic_nms: bool | None
    geometry: StaticGeometry | None  # None for a dynamic graph
    val: Dataset | None  # None skips the accuracy check
    int8_validator: Int8Validator | None

    def write_model(self, path: Path) -> ExportResult:
        """Export the model to `path`. If a check fails, raise and write no file."""
        run, input_settings, class_count = (
            self.run,
            self.run.settings.input,
            len(self.run.record.classes),
        )
        run_postprocessing = PostProcessor.from_run(run)
        postprocessing, int8_report = self._apply_export_options(run_postprocessing), None
        detector = load_detector(run, "cpu", fp32=True, score_floor=0.0)
        with write_atomically(path) as temporary_path:
            temporary_path.touch()  # fail on an unwritable directory before the slow trace
            _log.info("Exporting %s.", run.directory)
            predictor = Predictor(TorchDetector(detector, run.record.classes), input_settings)
            accuracy_check = (
                AccuracyCheck.from_predictor(run, predictor, self.val) if self.val else None
            )
            if not self.geometry:
                predictor = predictor.lift_detection_limit(postprocessing.uncapped_score)
            reference = TorchReference.from_predictor(predictor, self.geometry)
            if self.geometry:
                model = build_static_model(detector, self.geometry, class_count)
            else:
                model = build_dynamic_model(detector, input_settings, class_count)
            # Without thresholds and the score floor, a sample always has detections to compare.
            unthresholded = postprocessing.apply_options(0, self.raw, postprocessing.agnostic_nms)
            verified_count = reference.check_parity(
                _create_session(model, unthresholded), unthresholded
            )
            accuracy = None
            if accuracy_check:
                accuracy = accuracy_check.compare_model(
                    self._create_raw_session(model, run_postprocessing)
                )
            if self.int8_validator:
                model, postprocessing, int8_report = self._quantize_and_evaluate(
                    model, run_postprocessing, self.int8_validator
                )

            model = append_postprocessing(model, postprocessing)
            metadata = build_model_metadata(
                run, postprocessing, self.geometry, int8=bool(int8_report)
            )
            onnx.helper.set_model_props(model, metadata)
            temporary_path.write_bytes(model.SerializeToString())
            written_session = OnnxSession(str(temporary_path))
            if not int8_report:
                reference.check_parity(written_session, postprocessing)
        return ExportResult(path, metadata, verified_count, int8_report, accuracy)

    def _quantize_and_evaluate(
        self, fp32: onnx.ModelProto, run_postprocessing: PostProcessor, validator: Int8Validator
    ) -> tuple[onnx.ModelProto, PostProcessor, QuantizationReport]:
        """Return the int8 model, its post-processing, and its metrics compared with `fp32`."""
        _log.info("Converting the model to int8.")
        session = self._create_raw_session(fp32, run_postprocessing)
        int8 = quantize_model(
            fp32, map(session.build_input_feed, validator.iter_images(_QUANTIZATION_IMAGE_COUNT))
        )
        timed_detections = validator.benchmark_sessions(
            session, self._create_raw_session(int8, run_postprocessing)
        )
        int8_postprocessing, refitted_components = validator.refit_postprocessing(
            run_postprocessing, *timed_detections
        )
        run_postprocessing, int8_postprocessing = (
            self._apply_export_options(run_postprocessing),
            self._apply_export_options(int8_postprocessing),
        )
        fp32_benchmark, int8_benchmark = (
            ModelBenchmark(
                validator.compute_scores(detections, postprocessing),
                detections.latency_ms,
                model.ByteSize() / 1e6,
            )
            for detections, postprocessing, model in zip(
                timed_detections,
                (run_postprocessing, int8_postprocessing),
                (fp32, int8),
                strict=True,
            )
        )
        refitted_components = tuple(
            name for name in refitted_components if not (self.raw and name == "calibrator")
        )
        int8_report = QuantizationReport(
            fp32_benchmark, int8_benchmark, len(validator.ground_truth), refitted_components
        )
        if int8_report.map50_drop > _MAP50_DROP_WARNING_THRESHOLD:
            _log.warning(
                f"Quantisation lowers mAP50 on val by {100 * int8_report.map50_drop:.1f} points. "
                "Unless you need the speed, export it without --int8."
            )
        return int8, int8_postprocessing, int8_report

    def _create_raw_session(
        self, model: onnx.ModelProto, postprocessing: PostProcessor
    ) -> OnnxSession:
        """Return a session that outputs all candidates with their raw scores, as AP needs."""
        unfiltered = postprocessing.apply_options(0, raw=True, agnostic_nms=False)
        return _create_session(model, self._apply_score_floor(unfiltered))

    def _apply_export_options(self, postprocessing: PostProcessor) -> PostProcessor:
        """Apply `threshold`, `raw` and `agnostic_nms`, then the score floor."""
        return self._apply_score_floor(
            postprocessing.apply_options(self.threshold, self.raw, self.agnostic_nms)
        )

    def _apply_score_floor(self, postprocessing: PostProcessor) -> PostProcessor:
        """Clamp the thresholds above `model.score_floor`, which the graph does not apply."""
        min_score = np.nextafter(np.float32(self.run.settings.model.score_floor), np.float32(1))
        return replace(
            postprocessing,
            thresholds=np.maximum(postprocessing.thresholds, min_score),
            uncapped_score=max(postprocessing.uncapped_score, float(min_score)),
        )


def _create_session(model: onnx.ModelProto, postprocessing: PostProcessor) -> OnnxSession:
    return OnnxSession(append_postprocessing(model, postprocessing).SerializeToString())
