"""Assembly of complete ONNX models from the traced network, the resize and the post-processing."""

from collections.abc import Callable, Iterator, Mapping
from copy import deepcopy

import numpy as np
import onnx
import torch

from divalign_cli.detectors import Detector
from divalign_cli.engine.export.calibration_graph import build_calibration_graph
from divalign_cli.engine.export.dynamic_graph import DynamicShapeNetwork
from divalign_cli.engine.export.letterbox import StaticGeometry
from divalign_cli.engine.export.producer import PRODUCER_NAME
from divalign_cli.engine.export.resize_graph import OPSET, build_resize_graph
from divalign_cli.engine.export.static_graph import StaticShapeNetwork
from divalign_cli.engine.export.tracing import trace_to_onnx
from divalign_cli.engine.inference.postprocessing import PostProcessor
from divalign_cli.settings import ResolvedInputSettings

IMAGE_INPUT_NAME = "image"
_IR_VERSION = 8  # the IR version of `OPSET`; older runtimes reject a newer one


def build_dynamic_model(
    detector: Detector, input_settings: ResolvedInputSettings, class_count: int
) -> onnx.ModelProto:
    """Build a model for a uint8 (H, W, 3) image of any size: raw scores, thresholds 0."""
    # H and W differ and need padding, so that the tracer does not specialise on either.
    resized, dynamic_dim = torch.zeros((278, 422, 3), dtype=torch.uint8), torch.export.Dim.DYNAMIC
    resize_outputs = {"resized": resized, "extent": torch.ones(4), "stretch": torch.ones(4)}
    parameters = _get_graph_parameters(PostProcessor(None, np.zeros(class_count)))
    example_inputs = resize_outputs | {
        name: torch.tensor(value) for name, value in parameters.items()
    }
    network_graph = trace_to_onnx(
        DynamicShapeNetwork(detector),
        detector,
        example_inputs,
        ({0: dynamic_dim, 1: dynamic_dim}, *[None] * (len(example_inputs) - 1)),
    )
    for output in network_graph.output:
        output.type.tensor_type.shape.dim[0].dim_param = "detections"

    resize_graph = build_resize_graph().graph
    linked_names = dict(
        zip((output.name for output in resize_graph.output), resize_outputs, strict=True)
    )
    _rename_values(
        resize_graph,
        lambda name: (linked_names | {IMAGE_INPUT_NAME: IMAGE_INPUT_NAME}).get(
            name, f"resize.{name}"
        ),
    )
    graph = onnx.helper.make_graph(
        [*resize_graph.node, *network_graph.node],
        "",
        resize_graph.input,
        network_graph.output,
        [*resize_graph.initializer, *network_graph.initializer],
    )
    constants: dict[str, np.ndarray] = {
        "resize.short_side": np.array(input_settings.short_side, np.float64),
        "resize.max_aspect": np.array(input_settings.max_aspect, np.float64),
        **parameters,
    }
    return _build_model(graph, constants)


def build_static_model(
    detector: Detector, geometry: StaticGeometry, class_count: int
) -> onnx.ModelProto:
    """Build a static-shape model for a float (1, 3, H, W) image: raw scores, thresholds 0."""
    parameters = _get_graph_parameters(PostProcessor(None, np.zeros(class_count)))
    del parameters["uncapped_score"]  # the number of rows is fixed
    example_inputs = {
        IMAGE_INPUT_NAME: torch.zeros((1, 3, *geometry.size_hw)),
        **{name: torch.tensor(value) for name, value in parameters.items()},
    }
    network_graph = trace_to_onnx(
        StaticShapeNetwork(detector, geometry.network_hw), detector, example_inputs
    )
    return _build_model(network_graph, parameters)


def append_postprocessing(
    raw_model: onnx.ModelProto, postprocessing: PostProcessor
) -> onnx.ModelProto:
    """Return a copy of `raw_model` with the parameters and the calibrator of `postprocessing`."""
    model = deepcopy(raw_model)
    graph, parameters = model.graph, _get_graph_parameters(postprocessing)
    for initializer in graph.initializer:
        if (name := initializer.name) in parameters:
            initializer.CopyFrom(onnx.numpy_helper.from_array(parameters[name], name))
    if postprocessing.calibrator:
        calibration_graph, constants = build_calibration_graph(postprocessing.calibrator)
        output_name = calibration_graph.output[0].name
        _rename_values(
            calibration_graph, lambda name: "scores" if name == output_name else f"calibrate.{name}"
        )
        _rename_values(graph, lambda name: "calibrate.raw" if name == "scores" else name)
        graph.output[1].name = "scores"
        for node in calibration_graph.node:
            node.name = f"calibrate.{node.name}"
        graph.node.extend(_strip_metadata(calibration_graph).node)
        _add_constants(graph, {f"calibrate.{name}": value for name, value in constants.items()})
    return model


def _get_graph_parameters(postprocessing: PostProcessor) -> dict[str, np.ndarray]:
    """Return the traced networks' last arguments, which can be changed without a retrace."""
    return {
        "thresholds": postprocessing.thresholds.astype(np.float32),
        "is_class_aware": np.array([not postprocessing.agnostic_nms], np.float32),
        "uncapped_score": np.array([min(postprocessing.uncapped_score, 2)], np.float32),
    }


def _build_model(graph: onnx.GraphProto, constants: Mapping[str, np.ndarray]) -> onnx.ModelProto:
    """Wrap `graph` in a model whose only input is the image; `constants` replace the others."""
    graph.name = PRODUCER_NAME
    del graph.input[1:]
    _add_constants(_strip_metadata(graph), constants)
    opsets = [onnx.helper.make_opsetid("", OPSET)]
    return onnx.helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name=PRODUCER_NAME
    )


def _add_constants(graph: onnx.GraphProto, constants: Mapping[str, np.ndarray]) -> None:
    graph.initializer.extend(
        onnx.numpy_helper.from_array(value, name) for name, value in constants.items()
    )


def _rename_values(graph: onnx.GraphProto, map_name: Callable[[str], str]) -> None:
    """Apply `map_name` to every value name in `graph` and its subgraphs, in place.

    `onnx.compose` is not used because it drops the constants in the branches of an If node.
    """
    for subgraph in _iter_subgraphs(graph):
        for value in (
            *subgraph.input,
            *subgraph.output,
            *subgraph.initializer,
            *subgraph.value_info,
        ):
            value.name = map_name(value.name)
        for names in (names for node in subgraph.node for names in (node.input, node.output)):
            names[:] = [name and map_name(name) for name in names]


def _strip_metadata(graph: onnx.GraphProto) -> onnx.GraphProto:
    """Remove, in place, onnxscript's source locations, which contain local file paths."""
    for subgraph in _iter_subgraphs(graph):
        subgraph.ClearField("doc_string")
        for node in subgraph.node:
            node.ClearField("metadata_props")
    return graph


def _iter_subgraphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    """Yield `graph` and, recursively, the subgraphs in its node attributes."""
    yield graph
    for attribute in (attribute for node in graph.node for attribute in node.attribute):
        if attribute.HasField("g"):
            yield from _iter_subgraphs(attribute.g)
