import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import build_tiny_detector, make_batch, make_noise_images, make_tiny_settings
from torchvision.ops import box_iou, generalized_box_iou_loss

from divalign_cli.detectors.heads import padded_ground_truth
from divalign_cli.detectors.heads.anchor_points import AnchorPoints, compute_giou_loss

BOXES = [[[10, 12, 50, 60], [70, 20, 120, 110], [57, 97, 59, 99]], [], [[2, 3, 126, 125]]]
LABELS = [[0, 1, 1], [], [0]]


def run_supervised_pass(family, ignored=None):
    single_level_overrides = (
        {"model__neck": "mixer", "model__strides": [8]} if family == "task-aligned" else {}
    )
    detector = build_tiny_detector(make_tiny_settings(family, **single_level_overrides)).train()
    batch = make_batch(make_noise_images(3), BOXES, LABELS, ignored)
    features = detector.features(batch.pixels)
    return detector, features, detector.supervise(features, batch.truth)


@given(st.integers(0, 10**6))
def test_giou_loss_matches_torchvision_including_points_outside_the_box(seed):
    torch.manual_seed(seed)
    points = AnchorPoints(torch.rand(20, 2) * 100, torch.full((20,), 8.0))
    corners = torch.rand(2, 20, 2) * 80
    predicted_boxes, target_boxes = torch.cat(
        [corners, corners + 1 + torch.rand(2, 20, 2) * 50], -1
    )
    actual = compute_giou_loss(
        points.encode_distances(predicted_boxes), points.encode_distances(target_boxes)
    )
    torch.testing.assert_close(
        actual, generalized_box_iou_loss(predicted_boxes, target_boxes), atol=1e-4, rtol=0
    )


def test_each_object_gets_positive_locations_even_if_thinner_than_a_cell():
    positive_mask = run_supervised_pass("task-aligned")[2].locations.positive_mask.view(3, 16, 16)
    assert (
        positive_mask[0, 1:8, 1:6].sum()
        == positive_mask[0, 2:14, 9:15].sum()
        == positive_mask[2].sum()
        == 10
    )
    assert positive_mask[0, 12, 7]
    assert positive_mask.sum() == 31


def test_crowd_regions_are_excluded_from_the_class_loss():
    result = run_supervised_pass("task-aligned", [[], [[0, 0, 64, 128]], []])[2]
    (gradient,) = torch.autograd.grad(result.losses["class"], result.outputs.logits)
    negative_mask = (gradient[0, 1] > 0).all(-1).view(16, 16)
    assert negative_mask[:, 8:].all()
    assert not gradient[0, 1].view(16, 16, -1)[:, :8].any()


def test_max_class_target_equals_the_objects_max_iou():
    detector, features, result = run_supervised_pass("task-aligned")
    (gradient,) = torch.autograd.grad(result.losses["class"], result.outputs.logits)
    scores, boxes = detector.scored_boxes(features, torch.cat(detector.generate_anchors(features)))
    # The gradient of cross-entropy is (score - target) / n, and the second image has no targets.
    targets = scores - gradient[0] * (scores[1] / gradient[0, 1]).mean()
    ious = box_iou(torch.tensor(BOXES[2]).float(), boxes[2, result.locations.positive_mask[2]])
    assert targets[2, :, 0].max().item() == pytest.approx(ious.max().item(), abs=1e-4)
    assert targets[2, :, 1].abs().max() < 1e-4


@pytest.mark.parametrize("family", ["fcos", "task-aligned"])
def test_chunked_assignment_gives_identical_losses(family, monkeypatch):
    unchunked_losses = run_supervised_pass(family)[2].losses
    monkeypatch.setattr(padded_ground_truth, "_MAX_PAIRS_PER_CHUNK", 1)
    torch.testing.assert_close(run_supervised_pass(family)[2].losses, unchunked_losses)


def test_class_weights_match_worked_example():
    detector = build_tiny_detector(make_tiny_settings("task-aligned"))
    detector.set_class_weights(torch.tensor([90, 10]))
    assert detector.class_weights.tolist() == pytest.approx([100 / 120, 300 / 120])
    detector.set_class_weights(torch.tensor([90, 0]))
    assert detector.class_weights.tolist() == pytest.approx([1, 5])
