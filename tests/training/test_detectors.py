"""Compare the detectors with stock torchvision models that have the same weights."""

import copy

import numpy as np
import pytest
import torch
from tiny import (
    FAMILIES,
    STOCK_FAMILIES,
    build_tiny_detector,
    make_batch,
    make_noise_images,
    make_tiny_settings,
)
from torchvision.models.detection import FCOS, FasterRCNN, MaskRCNN, RetinaNet
from torchvision.models.detection.roi_heads import paste_masks_in_image
from torchvision.ops import MultiScaleRoIAlign, sigmoid_focal_loss

from divalign_cli.detectors.heads import matching
from divalign_cli.detectors.heads.padded_ground_truth import BACKGROUND_LABEL, IGNORE_LABEL
from divalign_cli.structures.image_batch import ImageBatch

BOXES = [[[10, 12, 50, 60], [30, 20, 120, 110], [70.5, 80.5, 90, 99]], [], [[2, 3, 126, 125]]]
LABELS = [[0, 1, 1], [], [0]]


class StockBackbone(torch.nn.Module):
    out_channels = 32

    def __init__(self, detector):
        super().__init__()
        self.detector = detector

    def forward(self, images):
        levels = self.detector.neck(
            self.detector.backbone(ImageBatch(images, [(128, 128)] * len(images)))
        )
        return {str(index): level for index, level in enumerate(levels)}


def build_stock_model(detector):
    settings = detector.settings
    common_options = {"min_size": 128, "max_size": 128, "image_mean": [0] * 3, "image_std": [1] * 3}
    if settings.detector == "fcos":
        return FCOS(
            StockBackbone(detector),
            2,
            anchor_generator=copy.deepcopy(detector.anchor_generator),
            head=detector.head,
            score_thresh=settings.score_floor,
            nms_thresh=settings.nms_iou,
            **common_options,
        )
    if settings.detector == "retinanet":
        anchors = copy.deepcopy(detector.anchor_generator)
        return RetinaNet(
            StockBackbone(detector),
            2,
            anchor_generator=anchors,
            head=detector.head,
            score_thresh=settings.score_floor,
            detections_per_img=100,
            **common_options,
        )
    rcnn = settings.rcnn
    if settings.has_masks:
        common_options["mask_roi_pool"] = MultiScaleRoIAlign(
            ["0", "1", "2"], rcnn.mask_pool_size, 2
        )
        common_options["mask_head"], common_options["mask_predictor"] = detector.mask_head
    return (MaskRCNN if settings.has_masks else FasterRCNN)(
        StockBackbone(detector),
        rpn_anchor_generator=copy.deepcopy(detector.anchor_generator),
        rpn_head=detector.rpn.head,
        rpn_pre_nms_top_n_train=rcnn.train_proposals,
        rpn_post_nms_top_n_train=rcnn.train_proposals,
        rpn_pre_nms_top_n_test=rcnn.test_proposals,
        rpn_post_nms_top_n_test=rcnn.test_proposals,
        box_roi_pool=MultiScaleRoIAlign(["0", "1", "2"], rcnn.pool_size, 2),
        box_head=detector.roi_heads.box_head,
        box_predictor=detector.roi_heads.box_predictor,
        box_batch_size_per_image=rcnn.regions,
        **common_options,
    )


def build_stock_compatible_detector(family, **changes):
    return build_tiny_detector(
        make_tiny_settings(
            family,
            model__extra_levels=True,
            model__fcos__level_reach=8,
            model__fcos__class_weight=1,
            **changes,
        )
    )


def compute_gradients(detector, losses):
    trainable_parameters = [weight for weight in detector.parameters() if weight.requires_grad]
    return torch.autograd.grad(sum(losses), trainable_parameters)


@pytest.mark.parametrize("views", [1, 2])
@pytest.mark.parametrize("family", STOCK_FAMILIES)
def test_losses_and_gradients_equal_stock(family, views, monkeypatch):
    # Make both implementations sample the first eligible boxes instead of random ones.
    monkeypatch.setattr(torch, "randperm", torch.arange)
    monkeypatch.setattr(
        matching, "_sample_priorities", lambda labels: torch.linspace(1, 0.5, labels.shape[1])
    )
    detector = build_stock_compatible_detector(family).train()
    batch = make_batch(make_noise_images(3 * views), BOXES, LABELS)
    actual_losses = detector.supervise(detector.features(batch.pixels), batch.truth).losses

    label_offset = int(family.endswith("rcnn"))
    targets = [
        {
            "boxes": annotations.boxes_xyxy,
            "labels": annotations.labels + label_offset,
            "masks": annotations.masks,
        }
        for annotations in batch.truth
    ] * views
    stock_losses = build_stock_model(detector).train()(list(batch.pixels.images.float()), targets)
    two_stage_names = ["loss_objectness", "loss_rpn_box_reg", "loss_classifier", "loss_box_reg"]
    names = {
        "fcos": ["classification", "bbox_regression", "bbox_ctrness"],
        "retinanet": ["classification", "bbox_regression"],
        "faster-rcnn": two_stage_names,
        "mask-rcnn": [*two_stage_names, "loss_mask"],
    }[family]
    torch.testing.assert_close(list(actual_losses.values()), [stock_losses[name] for name in names])
    torch.testing.assert_close(
        compute_gradients(detector, actual_losses.values()),
        compute_gradients(detector, stock_losses.values()),
        atol=1e-4,
        rtol=1e-3,
    )


@pytest.mark.parametrize("family", STOCK_FAMILIES)
@torch.no_grad()
def test_detections_equal_stock(family):
    detector = build_stock_compatible_detector(
        family, model__score_floor=0.005 if family == "retinanet" else 0.05
    ).eval()
    image_batch = ImageBatch.from_images(make_noise_images(2))
    stock_detections = build_stock_model(detector).eval()(list(image_batch.images.float()))
    for actual, expected in zip(
        detector.detect(detector.features(image_batch)), stock_detections, strict=True
    ):
        assert len(actual.scores) > 10
        torch.testing.assert_close(actual.scores, expected["scores"])
        # Detections whose scores are equal up to rounding may be ordered differently.
        expected_rows = torch.cat(
            [expected["boxes"], expected["labels"][:, None] - int(family.endswith("rcnn"))], 1
        )
        actual_rows = torch.cat([actual.boxes_xyxy, actual.labels[:, None]], 1)
        distance, nearest_indices = (actual_rows[:, None] - expected_rows).abs().amax(2).min(1)
        assert distance.max() < 1e-2
        if family == "mask-rcnn":
            pasted = paste_masks_in_image(
                actual.masks[:, None], expected["boxes"][nearest_indices], (128, 128)
            )
            torch.testing.assert_close(
                pasted, expected["masks"][nearest_indices], atol=1e-4, rtol=0
            )


@pytest.mark.parametrize("family", FAMILIES)
@torch.no_grad()
def test_inference_settings_are_applied(family):
    def detect_scores(**changes):
        detector = build_tiny_detector(
            make_tiny_settings(family, **{"model__score_floor": 0.005} | changes)
        ).eval()
        return detector.detect(detector.features(ImageBatch.from_images(make_noise_images(1))))[
            0
        ].scores

    baseline_scores = detect_scores(model__max_detections=5000)
    assert len(detect_scores(model__max_detections=7)) == 7
    score_floor = baseline_scores.median().item()
    assert detect_scores(model__score_floor=score_floor).min() > score_floor
    assert len(detect_scores(model__max_detections=5000, model__nms_iou=0.1)) < len(baseline_scores)


@pytest.mark.parametrize("family", FAMILIES)
def test_boxes_and_losses_stay_fp32_under_bf16(family):
    detector = build_tiny_detector(make_tiny_settings(family)).train()
    batch = make_batch(make_noise_images(1, 64, 1344), [[[1301, 11, 1333, 43]]], [[0]])
    fp32_anchors = detector.generate_anchors(detector.features(batch.pixels))
    detector.precision = torch.bfloat16
    features = detector.features(batch.pixels)
    assert {level.dtype for level in features.levels} == {torch.bfloat16}
    torch.testing.assert_close(detector.generate_anchors(features), fp32_anchors, atol=0, rtol=0)
    for loss in detector.supervise(features, batch.truth).losses.values():
        assert loss.dtype == torch.float32
        assert loss.isfinite()
    assert detector.eval().detect(features)[0].boxes_xyxy.dtype == torch.float32


def test_coarse_anchors_keep_their_true_stride():
    detector = build_tiny_detector(make_tiny_settings(model__extra_levels=True))
    coarsest = detector.generate_anchors(
        detector.features(ImageBatch.from_images(make_noise_images(1, 64, 800)))
    )[-1]
    assert ((coarsest[:, 0] + coarsest[:, 2]) / 2).tolist() == list(range(0, 800, 128))


@pytest.mark.parametrize("family", FAMILIES)
def test_images_without_objects_give_finite_losses(family):
    detector = build_tiny_detector(make_tiny_settings(family)).train()
    batch = make_batch(make_noise_images(2), [[], []], [[], []], ignored=[[], [[0, 0, 128, 128]]])
    losses = detector.supervise(detector.features(batch.pixels), batch.truth).losses
    assert all(loss.isfinite() for loss in losses.values())
    assert losses["class"] > 0


def test_fcos_excludes_crowd_regions_from_the_class_loss():
    detector = build_tiny_detector(make_tiny_settings()).train()
    batch = make_batch(make_noise_images(1), [[]], [[]], ignored=[[[-1, -1, 64, 200]]])
    features = detector.features(batch.pixels)
    supervised = detector.supervise(features, batch.truth)
    (gradient,) = torch.autograd.grad(supervised.losses["class"], supervised.outputs.logits)
    anchors = torch.cat(detector.generate_anchors(features))
    in_crowd = (anchors[:, 0] + anchors[:, 2]) / 2 < 64
    assert ((gradient[0, 0] == 0).all(1) == in_crowd).all()


def test_faster_rcnn_samples_no_background_from_a_crowd():
    detector = build_tiny_detector(make_tiny_settings("faster-rcnn")).train()
    batch = make_batch(
        make_noise_images(1), [[[90, 90, 120, 120]]], [[0]], ignored=[[[0, 0, 70, 128]]]
    )
    regions = detector.supervise(detector.features(batch.pixels), batch.truth).locations
    left, _, right, _ = regions.boxes_xyxy[regions.labels != IGNORE_LABEL].T
    assert len(left) > 1
    assert ((left + right) / 2 >= 70).all()
    assert regions.labels[0].max() == 0


@pytest.mark.parametrize(
    ("positive_count", "negative_count", "expected_counts"),
    [(9, 20, (2, 6)), (1, 20, (1, 7)), (9, 3, (2, 3))],
)
def test_subsampling_respects_positive_fraction_and_is_uniform(
    positive_count, negative_count, expected_counts
):
    torch.manual_seed(0)
    labels = torch.tensor(
        [IGNORE_LABEL] * 4 + [1] * positive_count + [BACKGROUND_LABEL] * negative_count
    )
    indices, valid_mask = matching.subsample_labels(labels.expand(4000, -1), 8, 0.25)
    selection = torch.zeros(4000, len(labels)).scatter_(1, indices, valid_mask.float())
    assert not selection[:, :4].any()
    for label, count in zip((1, BACKGROUND_LABEL), expected_counts, strict=True):
        label_selection = selection[:, labels == label]
        assert (label_selection.sum(1) == count).all()
        assert label_selection.mean(0).tolist() == pytest.approx(
            [count / label_selection.shape[1]] * label_selection.shape[1], abs=0.03
        )


def test_fcos_reports_no_empty_boxes_from_the_padding():
    detector = build_tiny_detector(make_tiny_settings(model__max_detections=5000)).eval()
    image_batch = ImageBatch.from_images([np.zeros((33, 33, 3), np.uint8)])
    boxes = detector.detect(detector.features(image_batch))[0].boxes_xyxy
    assert (boxes[:, 2:] > boxes[:, :2]).all()
    assert boxes.max() <= 33


def test_c4_runs_the_backbones_last_stage_on_each_region():
    c4 = {"model__neck": "none", "model__strides": [16], "model__rcnn__head": "backbone"}
    detector = build_tiny_detector(make_tiny_settings("faster-rcnn", **c4)).train()
    batch = make_batch(make_noise_images(3), BOXES, LABELS)
    features = detector.features(batch.pixels)
    assert [level.shape[1:] for level in features.levels] == [(192, 8, 8)]
    detector.supervise(features, batch.truth).losses["class"].backward()
    assert detector.backbone.rest[0][0][0].conv1.weight.grad.abs().sum() > 0


@pytest.mark.parametrize("family", ["fcos", "faster-rcnn"])
def test_label_smoothing_matches_worked_example(family):
    detector = build_tiny_detector(make_tiny_settings(family, model__label_smoothing=0.3)).train()
    batch = make_batch(make_noise_images(1), BOXES[2:], [[1]])
    supervised = detector.supervise(detector.features(batch.pixels), batch.truth)
    logits, locations = supervised.outputs.logits, supervised.locations
    if family == "fcos":
        targets = torch.zeros_like(logits)
        targets[0, locations.positive_mask] = torch.tensor([0.15, 0.85])
        total = sigmoid_focal_loss(logits, targets).sum() * detector.settings.fcos.class_weight
        expected = total / locations.positive_mask.sum()
    else:
        targets = 0.1 + 0.7 * torch.eye(3)[locations.labels[0] - BACKGROUND_LABEL]
        expected = -(targets * logits.log_softmax(1)).sum(1).mean()
    torch.testing.assert_close(supervised.losses["class"], expected)
