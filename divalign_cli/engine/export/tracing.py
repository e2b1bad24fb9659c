"""Conversion of a torch module to an ONNX graph with `torch.export`."""

import io
import logging
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, redirect_stderr, redirect_stdout
from typing import Any

import onnx
import onnx_ir
import torch
from onnx_ir.passes.common import ClearMetadataAndDocStringPass
from onnxscript.optimizer import optimize
from torch import Tensor, nn

from divalign_cli.detectors import Detector
from divalign_cli.detectors.ops.batch_norm_fusion import FusedConv2d
from divalign_cli.detectors.ops.depthwise import FastDepthwiseConv2d
from divalign_cli.detectors.ops.layer_replacement import replace_layers
from divalign_cli.engine.export.nms import ONNX_TRANSLATION_TABLE
from divalign_cli.engine.export.operator_rewrites import OperatorRewriteMode
from divalign_cli.engine.export.resize_graph import OPSET
from divalign_cli.errors import InputError

_MAX_WEIGHT_BYTES = 2**31 - 2**24  # protobuf's size limit, minus 16 MiB for the nodes


def trace_to_onnx(
    network: nn.Module,
    detector: Detector,
    example_inputs: Mapping[str, Tensor],
    dynamic_shapes: Any = None,
) -> onnx.GraphProto:
    """Trace `network`, which wraps `detector` on the CPU in fp32, on the named `example_inputs`.

    `dynamic_shapes` is that of `torch.export`, with one entry per input. Each node is named after
    its layer, as in `detector.backbone.stages.4.0/17`. The batch norms of `detector` are fused in
    place.
    """
    name = f"{detector.settings.detector} on {detector.settings.backbone}"
    if sum(weight.nbytes for weight in detector.state_dict().values()) > _MAX_WEIGHT_BYTES:
        raise InputError(f"{name} exceeds the 2 GB size limit of an ONNX file.")
    _fuse_batch_norms(detector)
    output_names = ["boxes", "scores", "labels"] + ["masks"] * detector.settings.has_masks
    try:
        with suppress_library_output(), torch.no_grad():
            program = torch.onnx.export(
                _OperatorRewriteWrapper(network).eval(),
                tuple(example_inputs.values()),
                input_names=list(example_inputs),
                output_names=output_names,
                dynamic_shapes=dynamic_shapes and (dynamic_shapes,),
                custom_translation_table=ONNX_TRANSLATION_TABLE,
                opset_version=OPSET,
                optimize=False,
                verbose=False,
            )
            assert program is not None
            # By default only small constants are folded, leaving ops that a runtime may lack.
            optimize(
                program.model,
                input_size_limit=_MAX_WEIGHT_BYTES,
                output_size_limit=_MAX_WEIGHT_BYTES,
            )
    except torch.onnx.OnnxExporterError as error:
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        reason = str(cause).strip().partition("\n")[0][:300]
        size_note = " for images of any size" if dynamic_shapes else ""
        raise InputError(
            f"PyTorch cannot export {name}{size_note}: {reason}\n"
            "Use `divalign predict`, or train with another model.backbone."
        ) from error
    for index, node in enumerate(program.model.graph):
        scopes = node.metadata_props.get("pkg.torch.onnx.name_scopes", "")
        layer_names = re.findall(r"'network\.([^']*)'", scopes)
        node.name = f"{layer_names[-1] if layer_names else node.op_type}/{index}"
    ClearMetadataAndDocStringPass()(program.model)  # stack traces contain local paths
    graph = onnx_ir.to_proto(program.model).graph
    del graph.value_info[:]  # the tracer's symbolic shapes, which runtimes infer again
    for value in (*graph.input, *graph.output, *graph.initializer):
        del value.metadata_props[:]
    return graph


class _OperatorRewriteWrapper(nn.Module):
    def __init__(self, network: nn.Module) -> None:
        super().__init__()
        self.network = network

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        with OperatorRewriteMode():
            return self.network(*inputs)


@torch.no_grad()
def _fuse_batch_norms(detector: Detector) -> None:
    """Fuse batch norms into the weights in place, which is much faster than tracing them."""
    replacements = {
        layer: FastDepthwiseConv2d.from_conv(layer)
        for layer in detector.modules()
        if type(layer) is FusedConv2d
    }
    for layer, conv in replacements.items():
        conv.weight, conv.bias = map(nn.Parameter, layer.compute_fused_parameters())
    replace_layers(detector, replacements)  # type: ignore[arg-type]


@contextmanager
def suppress_library_output() -> Iterator[None]:
    """Suppress the logs, warnings and prints of the exporter and quantiser, which are verbose."""
    previous_disable_level, handlers = logging.root.manager.disable, logging.root.handlers[:]
    logging.disable()
    try:
        with (
            warnings.catch_warnings(action="ignore"),
            redirect_stdout(io.StringIO()),
            redirect_stderr(io.StringIO()),
        ):
            yield
    finally:
        logging.disable(previous_disable_level)
        logging.root.handlers[:] = handlers  # `logging.info` adds one to a root that has none
