"""Reference implementations of the metrics, which import nothing from divalign.

pycocotools computes the COCO statistics and the COCO matches. The other metrics are plain loops
that follow their published definitions. `test_metrics_shared_samples.py` checks those loops against
the values of the original tools. `document` is a COCO annotation file and `records` a COCO results
list, both parsed.
"""

import copy
from collections import defaultdict
from dataclasses import dataclass
from statistics import fmean

import numpy as np
from pycocotools.coco import COCO
from pycocotools.cocoeval import COCOeval


def run_cocoeval(document, records, **parameters):
    """Return an evaluated and accumulated `COCOeval`, with `parameters` set on its `params`."""
    ground_truth = COCO()
    ground_truth.dataset = copy.deepcopy(document) | {"info": {}}
    ground_truth.createIndex()
    evaluator = COCOeval(ground_truth, ground_truth.loadRes(copy.deepcopy(records)), "bbox")
    vars(evaluator.params).update(parameters)
    evaluator.evaluate()
    evaluator.accumulate()
    return evaluator


def summarize_cocoeval(evaluator):
    """Return the 12 COCO statistics, with None where pycocotools reports -1."""
    evaluator.summarize()
    return [None if value == -1 else float(value) for value in evaluator.stats]


@dataclass(frozen=True)
class ReferenceMatch:
    """The result of pycocotools' matching for one detection."""

    record_index: int
    class_name: str
    score: float
    box_features: dict[str, float]  # cx, cy, w and h, relative to the image size
    is_ignored: bool
    is_true_positive: bool
    iou: float  # 0 unless it is a true positive


def match_with_pycocotools(document, records, iou_threshold):
    """Return a `ReferenceMatch` for each of the top 100 detections per image and class."""
    evaluator = run_cocoeval(
        document, records, iouThrs=np.array([iou_threshold]), areaRng=[[0, 1e10]]
    )
    matches = []
    for group in filter(None, evaluator.evalImgs):
        key = group["image_id"], group["category_id"]
        image, category = evaluator.cocoGt.imgs[key[0]], evaluator.cocoGt.cats[key[1]]
        annotation_ids = [annotation["id"] for annotation in evaluator._gts[key]]
        for rank, detection_id in enumerate(group["dtIds"]):
            record_index = detection_id - 1
            matched_id, is_ignored = group["dtMatches"][0, rank], bool(group["dtIgnore"][0, rank])
            is_true_positive = bool(matched_id) and not is_ignored
            iou = (
                float(evaluator.ious[key][rank, annotation_ids.index(matched_id)])
                if is_true_positive
                else 0.0
            )
            x, y, width, height = records[record_index]["bbox"]
            box_features = {
                "cx": (x + width / 2) / image["width"],
                "cy": (y + height / 2) / image["height"],
                "w": width / image["width"],
                "h": height / image["height"],
            }
            matches.append(
                ReferenceMatch(
                    record_index=record_index,
                    class_name=category["name"],
                    score=records[record_index]["score"],
                    box_features=box_features,
                    is_ignored=is_ignored,
                    is_true_positive=is_true_positive,
                    iou=iou,
                )
            )
    return matches


def select_matches(matches, score_threshold, class_name=None):
    """Return the non-ignored matches with at least `score_threshold`, optionally of one class."""
    return [
        match
        for match in matches
        if not match.is_ignored
        and match.score >= score_threshold
        and class_name in (None, match.class_name)
    ]


def count_objects(document):
    """Return the number of non-crowd annotations by class name."""
    return {
        category["name"]: sum(
            annotation["category_id"] == category["id"] and not annotation["iscrowd"]
            for annotation in document["annotations"]
        )
        for category in document["categories"]
    }


def group_into_bins(matches, bin_count, feature_names=()):
    """Group `matches` by their bin index on the score axis and on each box feature's axis."""
    bins = defaultdict(list)
    for match in matches:
        values = [match.score, *(match.box_features[name] for name in feature_names)]
        bins[tuple(min(int(value * bin_count), bin_count - 1) for value in values)].append(match)
    return bins


def compute_d_ece(matches, bin_count, feature_names=(), min_bin_count=1):
    """Compute D-ECE (Küppers et al. 2020). A bin below `min_bin_count` adds no error."""
    error = 0.0
    for bin_matches in group_into_bins(matches, bin_count, feature_names).values():
        if len(bin_matches) >= min_bin_count:
            precision = fmean(match.is_true_positive for match in bin_matches)
            mean_score = fmean(match.score for match in bin_matches)
            error += len(bin_matches) / len(matches) * abs(precision - mean_score)
    return error


def compute_laece(class_matches, bin_count=25):
    """Compute the LaECE of one class (Oksuz et al. 2023)."""
    error = 0.0
    for bin_matches in group_into_bins(class_matches, bin_count).values():
        mean_iou = fmean(match.iou for match in bin_matches)
        mean_score = fmean(match.score for match in bin_matches)
        error += len(bin_matches) / len(class_matches) * abs(mean_iou - mean_score)
    return error


def compute_laace(class_matches):
    """Compute the LaACE of one class (Kuzucu et al. 2024)."""
    return fmean(abs(match.iou - match.score) for match in class_matches)


def compute_lrp(class_matches, object_count, iou_threshold):
    """Compute the LRP of one class (Oksuz et al. 2018)."""
    ious = [match.iou for match in class_matches if match.is_true_positive]
    error_count = (len(class_matches) - len(ious)) + (object_count - len(ious))
    localisation_error = sum((1 - iou) / (1 - iou_threshold) for iou in ious)
    return (localisation_error + error_count) / (len(ious) + error_count)


def compute_lrp_components(class_matches, object_count):
    """Compute LRP's localisation, false positive and false negative components for one class."""
    ious = [match.iou for match in class_matches if match.is_true_positive]
    return 1 - fmean(ious), 1 - len(ious) / len(class_matches), 1 - len(ious) / object_count


def find_lrp_optimal_threshold(class_matches, object_count, iou_threshold):
    """Return the score threshold with the lowest LRP for one class, by exhaustive search."""
    return min(
        sorted((match.score for match in class_matches), reverse=True),
        key=lambda threshold: compute_lrp(
            select_matches(class_matches, threshold), object_count, iou_threshold
        ),
    )


def compute_iou(first_xywh, second_xywh):
    (x1, y1, width1, height1), (x2, y2, width2, height2) = first_xywh, second_xywh
    width = max(0, min(x1 + width1, x2 + width2) - max(x1, x2))
    height = max(0, min(y1 + height1, y2 + height2) - max(y1, y2))
    return width * height / (width1 * height1 + width2 * height2 - width * height)


def compute_voc_ap(document, records, category, iou_threshold=0.5):
    """Compute the 11-point and the all-point AP of one class, with crowds as `difficult` boxes."""
    annotations_by_image = defaultdict(list)
    for annotation in document["annotations"]:
        if annotation["category_id"] == category["id"]:
            annotations_by_image[annotation["image_id"]].append(annotation)
    class_records = [record for record in records if record["category_id"] == category["id"]]
    object_count = count_objects(document)[category["name"]]

    matched_ids, recalls, precisions = set(), [], []
    for record in sorted(class_records, key=lambda record: -record["score"]):
        annotations = annotations_by_image[record["image_id"]]
        ious = [compute_iou(record["bbox"], annotation["bbox"]) for annotation in annotations]
        if ious and max(ious) >= iou_threshold:
            best_annotation = annotations[ious.index(max(ious))]
            if best_annotation["iscrowd"]:
                continue
            matched_ids.add(best_annotation["id"])
        recalls.append(len(matched_ids) / object_count)
        precisions.append(len(matched_ids) / (len(precisions) + 1))

    def interpolate_precision(min_recall):
        points = zip(precisions, recalls, strict=True)
        return max((precision for precision, recall in points if recall >= min_recall), default=0)

    all_recalls = [count / object_count for count in range(1, object_count + 1)]
    return {
        "voc07": fmean(map(interpolate_precision, np.linspace(0, 1, 11))),
        "voc12": fmean(map(interpolate_precision, all_recalls)),
    }
