"""COCO matching and AP on random cases with many ties, against pycocotools."""

import pytest
from metric_cases import convert_coco_case, generate_tied_coco_case
from reference_metrics import match_with_pycocotools, run_cocoeval, summarize_cocoeval

from divalign_cli.metrics import ScoreOptions, overlaps, score
from divalign_cli.metrics.matching import Matcher

COCO_CASES = [
    *(pytest.param(generate_tied_coco_case(seed), id=f"sparse-{seed}") for seed in range(20)),
    *(
        pytest.param(generate_tied_coco_case(seed, 60, 220), id=f"dense-{seed}")
        for seed in range(3)
    ),
]


@pytest.mark.parametrize("coco_case", COCO_CASES)
def test_coco_statistics_and_per_class_ap_match(coco_case):
    evaluator = run_cocoeval(*coco_case)
    expected = summarize_cocoeval(evaluator)
    scores = score(*convert_coco_case(*coco_case), ScoreOptions(("map50", "map", "coco")))

    assert list(scores.coco.values()) == pytest.approx(expected, abs=1e-12)
    assert scores.values == pytest.approx({"map": expected[0], "map50": expected[1]}, abs=1e-12)
    for index, category_id in enumerate(evaluator.params.catIds):
        expected_ap = evaluator.eval["precision"][:, :, index, 0, -1].mean()
        actual_ap = scores.per_class[f"class {category_id}"]["map"]
        assert actual_ap == (None if expected_ap == -1 else pytest.approx(expected_ap, abs=1e-12))


@pytest.mark.parametrize("seed", range(8))
def test_ignored_region_equals_a_crowd_of_every_class(seed):
    document, records = generate_tied_coco_case(seed)
    boxes = document["annotations"]
    regions = [box | {"iscrowd": 1, "difficult": 1} for box in boxes[::3]]
    objects = [box for row, box in enumerate(boxes) if row % 3]
    crowds = [
        box | {"category_id": category_id, "id": 1000 * category_id + box["id"]}
        for box in regions
        for category_id in (3, 7)
    ]
    expected = summarize_cocoeval(
        run_cocoeval(document | {"annotations": objects + crowds}, records)
    )
    case = convert_coco_case(document | {"annotations": objects + regions}, records)
    assert list(score(*case, ScoreOptions(("coco",))).coco.values()) == pytest.approx(expected)


@pytest.mark.parametrize("coco_case", COCO_CASES)
def test_per_detection_matches_agree_down_to_zero_iou(coco_case, monkeypatch):
    monkeypatch.setattr(overlaps, "PAIR_CHUNK_SIZE", 50)
    matcher = Matcher(*convert_coco_case(*coco_case))

    for iou_threshold in (0.0, 0.1, 0.5):
        expected = {
            match.record_index: (not match.is_ignored, match.is_true_positive, match.iou)
            for match in match_with_pycocotools(*coco_case, iou_threshold)
        }
        matches = matcher.match_detections(iou_threshold)
        actual = zip(matches.is_evaluated, matches.is_true_positive, matches.ious, strict=True)
        assert dict(zip(matcher.ranking.rows, actual, strict=True)) == expected
