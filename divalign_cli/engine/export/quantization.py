"""Quantisation of an exported model to int8, with onnxruntime's quantiser.

Only the backbone and the neck are quantised. They account for nearly all of the latency, and the
head's outputs need more than 256 levels.
"""

from collections.abc import Iterable, Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import onnx
from onnxruntime.quantization import (  # type: ignore[import-untyped]
    CalibrationDataReader,
    QuantType,
    quantize_dynamic,
    quantize_static,
)

from divalign_cli.engine.export.tracing import suppress_library_output

InputFeed = dict[str, np.ndarray]
_QUANTIZED_NODE_PREFIXES = ("detector.backbone", "detector.neck")
_IMAGE_CHANNEL_COUNT = 3
# Without VNNI instructions, an x86 processor overflows on weights that use all 8 bits.
_WEIGHT_OPTIONS = {"per_channel": True, "reduce_range": True, "weight_type": QuantType.QInt8}


def quantize_model(
    model: onnx.ModelProto, calibration_inputs: Iterable[InputFeed]
) -> onnx.ModelProto:
    """Return an int8 copy of `model`.

    Convolutions are quantised statically, with activation ranges from `calibration_inputs`, so
    that activations stay 8-bit between them. A transformer's activations vary too much for fixed
    ranges, so its matrix products are quantised dynamically.
    """
    weight_shapes = {tensor.name: tensor.dims for tensor in model.graph.initializer}
    nodes = [node for node in model.graph.node if node.name.startswith(_QUANTIZED_NODE_PREFIXES)]
    matrix_names = {name for name, dims in weight_shapes.items() if len(dims) == 2}
    matmul_names = [
        node.name for node in nodes if node.op_type == "MatMul" and node.input[1] in matrix_names
    ]
    with TemporaryDirectory() as directory, suppress_library_output():
        onnx.save(model, path := Path(directory, "model.onnx"))
        if static_nodes := _select_convolution_nodes(nodes, weight_shapes):
            quantize_static(
                path,
                path,
                _InputFeedReader(iter(calibration_inputs)),
                activation_type=QuantType.QUInt8,
                op_types_to_quantize=sorted({node.op_type for node in static_nodes}),
                nodes_to_quantize=[node.name for node in static_nodes],
                **_WEIGHT_OPTIONS,
            )
        if matmul_names:
            quantize_dynamic(
                path, path, ["MatMul"], nodes_to_quantize=matmul_names, **_WEIGHT_OPTIONS
            )
        quantized_model = onnx.load(path)
    quantized_model.producer_name = model.producer_name  # the quantiser writes its own
    del quantized_model.graph.value_info[:]
    return quantized_model


def _select_convolution_nodes(
    nodes: list[onnx.NodeProto], weight_shapes: dict
) -> list[onnx.NodeProto]:
    """Return the convolutions and the Add, Relu, Clip and MaxPool nodes between them."""
    selected_nodes: list[onnx.NodeProto] = []
    quantized_outputs: set[str] = set()
    for node in nodes:
        if node.op_type == "Conv":
            # With only 3 input channels, an int8 convolution is slower than fp32.
            shape = weight_shapes.get(node.input[1])
            is_selected = shape is not None and shape[1] != _IMAGE_CHANNEL_COUNT
        elif node.op_type == "Add":
            is_selected = set(node.input) <= quantized_outputs
        else:
            is_selected = (
                node.op_type in ("Relu", "Clip", "MaxPool") and node.input[0] in quantized_outputs
            )
        if is_selected:
            selected_nodes.append(node)
            quantized_outputs.add(node.output[0])
    return selected_nodes


class _InputFeedReader(CalibrationDataReader):
    def __init__(self, input_feeds: Iterator[InputFeed]) -> None:
        self.input_feeds = input_feeds

    def get_next(self) -> InputFeed | None:
        return next(self.input_feeds, None)
