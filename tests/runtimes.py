"""Loaders of an exported model for each tested runtime, and a TensorRT compatibility check."""

import cv2
import onnx
import onnxruntime
import pytest

# A subset of docs/operators.md in onnx/onnx-tensorrt, for TensorRT 10.15: operators by the types of
# their first input. It omits those with data-dependent shapes, such as NonZero and If.
_FLOAT, _INT64, _BOOL = onnx.TensorProto.FLOAT, onnx.TensorProto.INT64, onnx.TensorProto.BOOL
_TENSORRT_OPERATORS_BY_TYPES = {
    (_FLOAT,): "AveragePool Clip Conv Erf Exp Floor GridSample LayerNormalization Log MatMul "
    "Gemm MaxPool Resize Sigmoid Softmax Sqrt",
    (_FLOAT, _INT64): "Abs Add DepthToSpace Div Equal Greater GreaterOrEqual Less Max Min Mod Mul "
    "Pad Pow ReduceMean ReduceMin ReduceSum Relu Sign Sub TopK",
    (_FLOAT, _INT64, _BOOL): "Cast CastLike Concat Constant Expand Gather Reshape Slice Split "
    "Squeeze Tile Transpose Unsqueeze",
    (_BOOL,): "And",
}
_TENSORRT_INPUT_TYPES = {
    name: types for types, names in _TENSORRT_OPERATORS_BY_TYPES.items() for name in names.split()
}


def _load_in_onnxruntime(path):
    session = onnxruntime.InferenceSession(path)
    return lambda image: session.run(None, {"image": image})


def _load_in_openvino(path):
    core = pytest.importorskip("openvino").Core()
    settings = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": 1}
    model = core.compile_model(str(path), "CPU", settings)
    return lambda image: model(image).to_tuple()


def _load_in_opencv(path):
    if cv2.getVersionMajor() < 5:
        pytest.skip("static graphs need OpenCV 5")
    net = cv2.dnn.readNetFromONNX(str(path))

    def forward(image):
        net.setInput(image)
        return net.forward(["boxes", "scores", "labels"])

    return forward


RUNTIME_LOADERS = {
    "onnxruntime": _load_in_onnxruntime,
    "openvino": _load_in_openvino,
    "opencv": _load_in_opencv,
}


def find_tensorrt_incompatibilities(path):
    """Return the model's dynamic shapes, and its operators and types that TensorRT lacks."""
    graph = onnx.shape_inference.infer_shapes(onnx.load(path), data_prop=True).graph
    values = {value.name: value.type.tensor_type for value in (*graph.input, *graph.value_info)}
    constants = {tensor.name: tensor for tensor in graph.initializer}
    constants |= {
        node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"
    }
    types = {name: tensor.data_type for name, tensor in constants.items()}
    types |= {name: value.elem_type for name, value in values.items()}
    unsupported = {
        onnx.TensorProto.DataType.Name(data_type)
        for data_type in {*types.values()} - {_FLOAT, _INT64, _BOOL}
    }
    if any(not dimension.dim_value for value in values.values() for dimension in value.shape.dim):
        unsupported.add("dynamic dimension")
    for node in graph.node:
        op_type, input_names = node.op_type, node.input
        attributes = {
            attribute.name: onnx.helper.get_attribute_value(attribute)
            for attribute in node.attribute
        }
        is_supported = op_type in _TENSORRT_INPUT_TYPES and (
            not input_names or types.get(input_names[0]) in _TENSORRT_INPUT_TYPES[op_type]
        )
        if is_supported and (
            op_type.startswith("Reduce") or op_type in ("Squeeze", "Unsqueeze", "TopK")
        ):
            is_supported = all(name in constants for name in input_names[1:])
        if is_supported and op_type == "TopK":
            k_value = onnx.numpy_helper.to_array(constants[input_names[1]]).item()
            is_supported = attributes.get("sorted", 1) and k_value < 3840
        if is_supported and op_type == "Resize":
            coordinate_mode = attributes["coordinate_transformation_mode"]
            is_supported = attributes["mode"] in (b"nearest", b"linear") and not attributes.get(
                "antialias"
            )
            is_supported &= coordinate_mode in (b"half_pixel", b"pytorch_half_pixel", b"asymmetric")
        if not is_supported:
            unsupported.add(op_type)
    return unsupported
