"""Compare calibrators under domain shift: pooled or per class, fitted on clean or corrupted `val`.

    python -m benchmarks.calibrators RUN...

Each calibrator is fitted on a run's `val` and evaluated on its test domains. Runs with the same
test domains are averaged as seeds. Prints D-ECE in percent, with the recall in parentheses.
"""

import argparse
from collections import defaultdict
from dataclasses import replace
from itertools import product
from statistics import fmean

import numpy as np

from benchmarks.common import print_row
from divalign_cli.api.load import load
from divalign_cli.calibration import CALIBRATION_METHODS, fit_calibrator
from divalign_cli.datasets import Dataset, read_image
from divalign_cli.engine.evaluation.domains import Domain, load_evaluation_input
from divalign_cli.errors import InputError
from divalign_cli.loading.views import make_augmented_views
from divalign_cli.metrics import ScoreOptions, score
from divalign_cli.structures import VAL_DOMAIN, DetectionTable

SCORE_OPTIONS = ScoreOptions(metrics=("d-ece",))
SCOPE_NAMES = {False: "pooled", True: "per class"}


def predict_corrupted(run: str, val_dataset: Dataset) -> DetectionTable:
    """Predict on each image of `val_dataset` under one corruption, sampled as in training."""
    model, detections = load(run), []
    for index in range(len(val_dataset)):
        image, rng = read_image(val_dataset.get_image_path(index)), np.random.default_rng(index)
        views = make_augmented_views(image, [True], model.settings.views, rng, augment=False)
        detections += model.predictor(views.images)
    return DetectionTable.from_detections(detections)


def calibrate_detections(
    method: str, per_class: bool, val_domain: Domain, table: DetectionTable
) -> DetectionTable:
    scores = fit_calibrator(method, val_domain.ground_truth, val_domain.detections, SCORE_OPTIONS)(
        table.scores
    )
    for label in range(len(val_domain.ground_truth.classes) if per_class else 0):
        class_detections = val_domain.detections.select_rows(val_domain.detections.labels == label)
        class_mask = table.labels == label
        try:
            scores[class_mask] = fit_calibrator(
                method, val_domain.ground_truth, class_detections, SCORE_OPTIONS
            )(table.scores[class_mask])
        except InputError:  # too few detections, so keep the pooled calibrator's scores
            continue
    return replace(table, scores=scores + 1e-9 * (table.scores - scores))  # breaks isotonic's ties


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="+")
    results: dict[str, dict[str, list]] = defaultdict(lambda: defaultdict(list))
    for run in parser.parse_args().runs:
        target_domains = load_evaluation_input(
            run, raw=True, read_options=None, device="auto"
        ).domains
        clean_val = target_domains.pop(VAL_DOMAIN)
        fitting_domains = {
            "clean": clean_val,
            "corrupted": replace(
                clean_val, detections=predict_corrupted(run, clean_val.ground_truth)
            ),
        }
        for target in target_domains.values():
            tables = {"none": target.detections} | {
                f"{method}, {SCOPE_NAMES[per_class]}, {variant}": calibrate_detections(
                    method, per_class, fitting_domains[variant], target.detections
                )
                for variant, per_class, method in product(
                    fitting_domains, (False, True), CALIBRATION_METHODS
                )
            }
            for name, table in tables.items():
                scores = score(target.ground_truth, table, SCORE_OPTIONS)
                results[name][", ".join(target_domains)].append(
                    (scores.values["d-ece"], scores.tally.found)
                )
    print_row("Calibrator", *results["none"], "Mean", heading=True)
    for name, results_by_shift in results.items():
        means = [
            tuple(map(fmean, zip(*values, strict=True))) for values in results_by_shift.values()
        ]
        formatted_cells = [f"{100 * d_ece:.1f} ({recall:.0%})" for d_ece, recall in means]
        print_row(name, *formatted_cells, f"{100 * fmean(d_ece for d_ece, _ in means):.1f}")


if __name__ == "__main__":
    main()
