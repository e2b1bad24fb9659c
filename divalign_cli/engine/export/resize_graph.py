# mypy: ignore-errors
"""`compute_input_hw` and `resize_image` of `loading/geometry.py` in ONNX, with OpenCV's rounding.

onnxscript compiles the `@script` functions; Python never executes them.
"""

import onnx
import onnx.inliner
from onnxscript import DOUBLE, FLOAT, INT32, INT64, UINT8, script
from onnxscript import opset18 as op
from onnxscript.optimizer import optimize

OPSET = op.version
_DOUBLE, _FLOAT, _INT32, _INT64, _UINT8 = (
    int(tensor_type.dtype) for tensor_type in (DOUBLE, FLOAT, INT32, INT64, UINT8)
)


def build_resize_graph() -> onnx.ModelProto:
    model = onnx.inliner.inline_local_functions(_resize_image.to_model_proto())
    return optimize(model)


@script()
def _repeat_per_channel(values: INT64) -> INT64:
    """Repeat each of N `values` 3 times; broadcasting over interleaved channels is far slower."""
    return op.Reshape(op.Expand(op.Unsqueeze(values, [1]), [1, 3]), [-1])


@script()
def _count_block_pixels(block_count: INT64, block_size: INT64, axis_length: INT64) -> INT64:
    """Return the pixel count of each block along one axis; the last block may be partial."""
    return op.Min(block_size, axis_length - op.Range(0, op.Squeeze(block_count), 1) * block_size)


@script()
def _average_blocks(image: UINT8, size_hw: INT64, block_size: INT64) -> UINT8:
    """Downscale `image` by an integer factor of shape (1,), averaging each square of pixels."""
    scaled_hw = op.Cast(size_hw, to=_DOUBLE) * op.Reciprocal(op.Cast(block_size, to=_DOUBLE))
    blocks_hw = op.Cast(op.Round(scaled_hw), to=_INT64)
    rows, columns = op.Split(blocks_hw, num_outputs=2)
    height, width = op.Split(size_hw, num_outputs=2)
    cropped = op.Slice(image, [0, 0], blocks_hw * block_size, [0, 1])
    padding_hw = blocks_hw * block_size - op.Shape(cropped, end=2)
    padded = op.Pad(cropped, op.Concat([0, 0, 0], padding_hw, [0], axis=0))
    block_rows = op.Cast(op.Reshape(padded, op.Concat(rows, block_size, [-1], axis=0)), to=_FLOAT)
    column_sums = op.Reshape(op.ReduceSum(block_rows, [1]), op.Concat([-1], block_size * 3, axis=0))
    identity = op.Reshape([1.0, 0.0, 0.0, 0.0, 1.0, 0.0, 0.0, 0.0, 1.0], [3, 3])
    sums = column_sums @ op.Tile(
        identity, op.Concat(block_size, [1], axis=0)
    )  # (rows * columns, 3)
    sums = op.Reshape(sums, op.Concat(rows, [-1], axis=0))

    pixels_per_block_y = op.Unsqueeze(
        op.Cast(_count_block_pixels(rows, block_size, height), to=_FLOAT), [1]
    )
    pixels_per_block_x = op.Cast(
        _repeat_per_channel(_count_block_pixels(columns, block_size, width)), to=_FLOAT
    )
    # OpenCV rounds halves to even, except in complete 2 x 2 blocks, where it rounds them up.
    block_length = op.Cast(block_size, to=_FLOAT)
    full_block_means = (
        sums * op.Reciprocal(block_length * block_length)
        + op.Cast(block_length == 2.0, to=_FLOAT) * 0.125
    )
    is_full_block = op.Cast(pixels_per_block_y == block_length, to=_FLOAT) * op.Cast(
        pixels_per_block_x == block_length, to=_FLOAT
    )
    means = full_block_means * is_full_block + sums / (pixels_per_block_y * pixels_per_block_x) * (
        1.0 - is_full_block
    )
    return op.Reshape(op.Cast(op.Round(means), to=_UINT8), op.Concat(blocks_hw, [3], axis=0))


@script()
def _compute_bilinear_taps(input_size: INT64, output_size: INT64) -> (INT64, INT64, INT64):
    """Return each output pixel's two source indices and the second's weight, in units of 1/2048."""
    scale = op.Reciprocal(op.Cast(output_size, to=_DOUBLE) / op.Cast(input_size, to=_DOUBLE))
    centers = op.Cast(op.Range(0, op.Squeeze(output_size), 1), to=_DOUBLE) + 0.5
    locations = op.Cast(centers * scale - 0.5, to=_FLOAT)
    floor_indices = op.Cast(op.Floor(locations), to=_INT64)
    weight = op.Cast(op.Round((locations - op.Floor(locations)) * 2048.0), to=_INT64)
    return op.Max(floor_indices, 0), op.Min(floor_indices + 1, input_size - 1), weight


@script()
def _resize_bilinear(image: UINT8, size_hw: INT64) -> UINT8:
    rows, columns = op.Split(size_hw, num_outputs=2)
    left, right, right_weights = _compute_bilinear_taps(op.Shape(image, start=1, end=2), columns)
    top, bottom, bottom_weights = _compute_bilinear_taps(op.Shape(image, end=1), rows)
    x_weights = op.Cast(_repeat_per_channel(right_weights), to=_INT32)
    y_weights = op.Cast(op.Unsqueeze(bottom_weights, [1]), to=_INT32)
    left_pixels = op.Cast(op.Flatten(op.Gather(image, left, axis=1)), to=_INT32)
    right_pixels = op.Cast(op.Flatten(op.Gather(image, right, axis=1)), to=_INT32)
    interpolated_rows = (left_pixels * (2048 - x_weights) + right_pixels * x_weights) / 16
    top_term = op.Gather(interpolated_rows, top) * (2048 - y_weights) / 65536
    resized = op.Cast(
        (top_term + op.Gather(interpolated_rows, bottom) * y_weights / 65536 + 2) / 4, to=_UINT8
    )
    return op.Reshape(resized, op.Concat(size_hw, [3], axis=0))


@script()
def _resize_image(
    image: UINT8["height", "width", 3],  # noqa: F821, UP037
    short_side: DOUBLE,
    max_aspect: DOUBLE,
) -> (UINT8[None, None, 3], FLOAT[4], FLOAT[4]):
    """Return the resized image, its (W, H, W, H), and the factors that scale boxes to `image`."""
    size_hw = op.Shape(image, end=2)
    sides = op.Cast(size_hw, to=_DOUBLE)
    scale = short_side / op.Max(op.ReduceMin(sides), op.ReduceMax(sides) / max_aspect)
    input_hw = op.Max(op.Cast(op.Round(sides * scale), to=_INT64), 1)
    block_size = op.Max(op.ReduceMin(size_hw / input_hw), 1)
    if op.Squeeze(block_size) > 1:
        downscaled = _average_blocks(image, size_hw, block_size)
    else:
        downscaled = op.Identity(image)
    if op.ReduceMax(op.Abs(op.Shape(downscaled, end=2) - input_hw), keepdims=0) > 0:
        resized = _resize_bilinear(downscaled, input_hw)
    else:
        resized = op.Identity(downscaled)
    extent = op.Cast(op.Gather(input_hw, [1, 0, 1, 0]), to=_FLOAT)
    scale_factors = op.Cast(op.Gather(size_hw, [1, 0, 1, 0]), to=_FLOAT) / extent
    return resized, extent, scale_factors
