"""Average precision and recall. Results are per class, with NaN for a class without objects."""

from collections.abc import Callable, Iterator
from itertools import pairwise

import numpy as np

from divalign_cli.metrics.arrays import FloatArray, compute_nanmean, divide_or_nan
from divalign_cli.metrics.matching import AreaRange, Matcher, Matches
from divalign_cli.metrics.weighted_metrics import (
    ImageWeights,
    WeightedMetric,
    build_span_counts,
    evaluate_unweighted,
)

# `linspace`, as in the reference tools: some values are a rounding error above their decimal value.
COCO_IOU_THRESHOLDS: list[float] = np.linspace(0.5, 0.95, 10).tolist()
COCO_RECALL_THRESHOLDS = np.linspace(0, 1, 101)
VOC07_RECALL_THRESHOLDS = np.linspace(0, 1, 11)
COCO_AREA_RANGES = {"s": (0.0, 32.0**2), "m": (32.0**2, 96.0**2), "l": (96.0**2, np.inf)}


def build_ap_metric(matches: Matches, recall_thresholds: FloatArray | None) -> WeightedMetric:
    """Build the per-class AP: the mean interpolated precision at `recall_thresholds`.

    With None, AP is the area under the whole interpolated precision-recall curve.
    """
    generate_curves = _build_curve_generator(matches)

    def compute_ap(weights: ImageWeights) -> FloatArray:
        object_counts = matches.count_objects(weights)
        ap = np.where(object_counts > 0, 0, np.nan)
        for label, recall_steps, precisions in generate_curves(weights):
            # Weight each true positive's precision by the recall steps that it is first to reach.
            object_count = np.maximum(object_counts[label], 1)
            if recall_thresholds is not None:
                recall_steps = np.searchsorted(
                    recall_thresholds, recall_steps / object_count, "right"
                )
            increments = recall_steps[1:] - recall_steps[:-1]
            area = precisions[0] * recall_steps[0] + (precisions[1:] * increments).sum(0)
            step_count = object_count if recall_thresholds is None else len(recall_thresholds)
            ap[label] += area / step_count
        return ap

    return compute_ap


def compute_precision_curves(matches: Matches) -> dict[int, FloatArray]:
    """Return the interpolated precision at COCO's recall thresholds, per class with objects."""
    object_counts = evaluate_unweighted(matches.count_objects)
    curves = {
        label: np.zeros(len(COCO_RECALL_THRESHOLDS))
        for label in np.flatnonzero(object_counts).tolist()
    }
    for label, true_positive_counts, precisions in _build_curve_generator(matches)(None):
        indices = np.searchsorted(
            true_positive_counts[:, 0] / object_counts[label], COCO_RECALL_THRESHOLDS
        )
        curves[label] = np.append(precisions, 0)[indices]  # 0 beyond the maximum recall
    return curves


def _build_curve_generator(
    matches: Matches,
) -> Callable[[ImageWeights], Iterator[tuple[int, np.ndarray, FloatArray]]]:
    """Build a generator of (label, cumulative true positive counts, interpolated precisions).

    Both arrays are (T, R), for the class's T true positives and R resamples; classes with T = 0 are
    skipped. Precision increases only at a true positive, so these alone determine its envelope.
    """
    # Each span of ranks ends at a true positive, and starts after the previous one of its class.
    ranking, ends = matches.ranking, matches.true_positive_ranks + 1
    starts = np.maximum(np.append(0, ends)[:-1], ranking.class_offsets[ranking.labels[ends - 1]])
    count_span_detections = build_span_counts(
        matches.is_evaluated, starts, ends, ranking.image_indices
    )
    true_positive_images = ranking.image_indices[matches.true_positive_ranks]
    class_offsets = np.searchsorted(matches.true_positive_ranks, ranking.class_offsets).tolist()

    def generate_curves(weights: ImageWeights) -> Iterator[tuple[int, np.ndarray, FloatArray]]:
        span_counts = count_span_detections(weights)
        for label, (start, end) in enumerate(pairwise(class_offsets)):
            if end > start:
                image_indices = true_positive_images[start:end]
                true_positive_weights = (
                    np.ones((len(image_indices), 1)) if weights is None else weights[image_indices]
                )
                true_positive_counts = true_positive_weights.cumsum(axis=0)
                precisions = true_positive_counts / np.maximum(
                    span_counts[start:end].cumsum(axis=0), 1
                )
                yield label, true_positive_counts, np.maximum.accumulate(precisions[::-1])[::-1]

    return generate_curves


def build_coco_ap_metric(matcher: Matcher, area_range: AreaRange | None = None) -> WeightedMetric:
    """Build the per-class COCO AP, averaged over the IoU thresholds from 0.5 to 0.95."""
    ap_metrics = [
        build_ap_metric(
            matcher.match_detections(iou, area_range=area_range), COCO_RECALL_THRESHOLDS
        )
        for iou in COCO_IOU_THRESHOLDS
    ]
    return lambda weights: np.mean([ap_metric(weights) for ap_metric in ap_metrics], axis=0)


def compute_coco_average_recall(
    matcher: Matcher, area_range: AreaRange | None = None, max_detections: float = np.inf
) -> FloatArray:
    """Compute the per-class COCO AR of the top `max_detections` per image and class."""
    ranking, recalls = matcher.ranking, []
    for iou in COCO_IOU_THRESHOLDS:
        matches = matcher.match_detections(iou, area_range=area_range)
        true_positive_ranks = matches.true_positive_ranks[
            ranking.ranks_within_group[matches.true_positive_ranks] < max_detections
        ]
        true_positive_counts = np.diff(np.searchsorted(true_positive_ranks, ranking.class_offsets))
        recalls.append(
            divide_or_nan(true_positive_counts, evaluate_unweighted(matches.count_objects))
        )
    return np.mean(recalls, axis=0)


def compute_coco_summary(matcher: Matcher) -> dict[str, float | None]:
    """Compute the 12 statistics of `COCOeval.summarize`, with None where it reports -1."""
    ap_metrics = {
        "AP": build_coco_ap_metric(matcher),
        "AP50": build_ap_metric(
            matcher.match_detections(COCO_IOU_THRESHOLDS[0]), COCO_RECALL_THRESHOLDS
        ),
        "AP75": build_ap_metric(
            matcher.match_detections(COCO_IOU_THRESHOLDS[5]), COCO_RECALL_THRESHOLDS
        ),
        **{
            f"AP{size}": build_coco_ap_metric(matcher, area_range)
            for size, area_range in COCO_AREA_RANGES.items()
        },
    }
    per_class = {
        **{name: evaluate_unweighted(ap_metric) for name, ap_metric in ap_metrics.items()},
        "AR1": compute_coco_average_recall(matcher, max_detections=1),
        "AR10": compute_coco_average_recall(matcher, max_detections=10),
        "AR100": compute_coco_average_recall(matcher),
        **{
            f"AR{size}": compute_coco_average_recall(matcher, area_range)
            for size, area_range in COCO_AREA_RANGES.items()
        },
    }
    return {name: compute_nanmean(values) for name, values in per_class.items()}
