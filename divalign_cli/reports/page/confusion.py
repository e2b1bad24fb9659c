"""The report's confusion matrix, with rare classes merged to bound its size."""

from dataclasses import dataclass

import numpy as np

from divalign_cli.metrics.operating_point import ConfusionMatrixCounts

_MAX_MATRIX_CLASSES = 12


@dataclass(frozen=True)
class DisplayedConfusionMatrix:
    """Counts by true class (row) and detected class (column). The last of each is background."""

    classes: list[str]
    counts: list[list[int]]
    has_merged_classes: bool  # if true, the last of `classes` aggregates all rarer classes


def build_confusion_matrix(
    confusions: ConfusionMatrixCounts, sorted_class_counts: dict[str, int]
) -> DisplayedConfusionMatrix:
    present_classes = {name for pair in confusions for name in pair}
    names = [name for name in sorted_class_counts if name in present_classes]
    has_merged_classes = len(names) > _MAX_MATRIX_CLASSES
    displayed_classes = (
        [*names[: _MAX_MATRIX_CLASSES - 1], "other classes"] if has_merged_classes else names
    )
    class_indices = {
        name: min(index, len(displayed_classes) - 1) for index, name in enumerate(names)
    } | {None: -1}
    counts = np.zeros((len(displayed_classes) + 1, len(displayed_classes) + 1), int)
    for (true_class, detected_class), count in confusions.items():
        counts[class_indices[true_class], class_indices[detected_class]] += count
    return DisplayedConfusionMatrix(displayed_classes, counts.tolist(), has_merged_classes)
