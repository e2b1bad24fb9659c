"""Comparison of a teacher and its student in metrics, latency and size."""

from collections.abc import Sequence
from statistics import median
from time import perf_counter

from divalign_cli.datasets import read_image
from divalign_cli.engine.evaluation.distillation import DistillationResult, ModelProfile
from divalign_cli.engine.evaluation.domains import EvaluationInput, predict_domains
from divalign_cli.engine.evaluation.result import Evaluation
from divalign_cli.engine.inference.cached_predictor import CachedPredictor
from divalign_cli.engine.inference.predictor import Predictor
from divalign_cli.engine.training.data import load_evaluation_datasets
from divalign_cli.runs import Run, find_run
from divalign_cli.structures import VAL_DOMAIN, Image

_TIMED_IMAGE_COUNT = 9


def compare_with_teacher(
    teacher: Run, student_evaluation: Evaluation, device: str
) -> DistillationResult:
    """Evaluate `teacher` on the domains of `student_evaluation`, and time both models."""
    student = find_run(student_evaluation.run)
    datasets = load_evaluation_datasets(student, None, None)
    domains = predict_domains(CachedPredictor(teacher, device), datasets)
    options = student.settings.eval.to_score_options()
    teacher_evaluation = Evaluation.from_input(
        EvaluationInput(teacher, domains, options, teacher.read_calibrator())
    )
    val_dataset, value_range = datasets[VAL_DOMAIN], student.settings.input.value_range
    images = [
        read_image(val_dataset.get_image_path(index % len(val_dataset)), value_range)
        for index in range(_TIMED_IMAGE_COUNT)
    ]

    def profile_run(run: Run, evaluation: Evaluation) -> ModelProfile:
        latency_ms = _measure_latency_ms(Predictor.from_run(run, device), images)
        return ModelProfile(evaluation, latency_ms, run.weights_path.stat().st_size / 1e6)

    return DistillationResult(
        profile_run(teacher, teacher_evaluation), profile_run(student, student_evaluation)
    )


def _measure_latency_ms(predictor: Predictor, images: Sequence[Image]) -> float:
    """Return the median latency over `images`, after one pass that warms up each size's kernels."""
    durations = []
    for image in (*images, *images):
        start_time = perf_counter()
        predictor.predict_images([image])
        durations.append(perf_counter() - start_time)
    return 1000 * median(durations[len(images) :])
