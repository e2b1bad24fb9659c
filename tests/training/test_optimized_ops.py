"""Compare the optimized operations with torch's and torchvision's implementations."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import build_tiny_detector, make_tiny_settings
from torchvision.ops import batched_nms

from divalign_cli.detectors.ops.depthwise import FastDepthwiseConv2d
from divalign_cli.detectors.ops.roi_align import RoiPooler
from divalign_cli.detectors.outputs import Features


def make_random_boxes(count, max_offset, max_size):
    corners = torch.rand(count, 2) * max_offset
    return torch.cat([corners, corners + 0.1 + torch.rand(count, 2) ** 2 * max_size], 1)


@given(st.integers(0, 10**6), st.sampled_from([[16], [8, 16, 32]]), st.integers(1, 7))
def test_pooling_and_its_gradient_equal_roi_align(seed, strides, size):
    torch.manual_seed(seed)
    levels = [
        torch.randn(3, 4, 320 // level_stride, 480 // level_stride, requires_grad=True)
        for level_stride in strides
    ]
    boxes = [
        make_random_boxes(count, 500, 900) - 30 for count in (9, 0, 5)
    ]  # some exceed the image
    pool, sizes_hw = RoiPooler(strides, size), [(320, 480)] * 3
    optimized = pool(Features({}, levels, sizes_hw), boxes)
    reference = pool.align(dict(zip(map(str, strides), levels, strict=True)), boxes, sizes_hw)
    torch.testing.assert_close(optimized, reference, atol=1e-4, rtol=0)
    output_gradient = torch.randn_like(reference)
    gradients = [
        torch.autograd.grad(pooled, levels, output_gradient) for pooled in (optimized, reference)
    ]
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=0)


def make_pair_strategy(minimum, maximum):
    return st.tuples(st.integers(minimum, maximum), st.integers(minimum, maximum))


@given(
    make_pair_strategy(1, 8),
    make_pair_strategy(1, 3),
    make_pair_strategy(0, 3),
    make_pair_strategy(0, 6),
    st.booleans(),
    st.booleans(),
)
def test_depthwise_gradients_equal_torch(kernel, stride, padding, extra_size, bias, bf16):
    torch.manual_seed(0)
    optimized, reference = (
        layer_class(20, 20, kernel, stride, padding, groups=20, bias=bias)
        for layer_class in (FastDepthwiseConv2d, torch.nn.Conv2d)
    )
    reference.load_state_dict(optimized.state_dict())
    images = torch.randn(
        2, 20, kernel[0] + extra_size[0], kernel[1] + extra_size[1], requires_grad=True
    )
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        output = optimized(images.contiguous(memory_format=torch.channels_last))
    reference_output, output_gradient = reference(images), torch.randn(output.shape)
    for actual, expected in zip(
        (
            output,
            *torch.autograd.grad(
                output.float(), [images, *optimized.parameters()], output_gradient
            ),
        ),
        (
            reference_output,
            *torch.autograd.grad(
                reference_output, [images, *reference.parameters()], output_gradient
            ),
        ),
        strict=True,
    ):
        assert (actual - expected).norm() <= (0.02 if bf16 else 1e-5) * expected.norm()


@pytest.mark.parametrize("max_offset", [2, 30, 300])
def test_nms_on_score_prefix_equals_nms_on_all_boxes(max_offset):
    torch.manual_seed(0)
    detector = build_tiny_detector(
        make_tiny_settings(model__max_detections=20, model__score_floor=0)
    )
    boxes, labels = (
        make_random_boxes(900, max_offset, 5) + torch.tensor([0, 0, 40, 40]),
        torch.randint(2, (900,)),
    )
    scores = torch.rand(900).sort(descending=True).values
    detections = detector._apply_nms(boxes, scores, labels, (999, 999))
    assert torch.equal(detections.boxes_xyxy, boxes[batched_nms(boxes, scores, labels, 0.5)[:20]])
