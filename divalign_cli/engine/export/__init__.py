"""Export of a detector as one ONNX graph that maps an image to its final detections.

`dynamic_graph` accepts any image size and follows `resize_graph`, which is written directly in
ONNX because torch cannot trace its shapes. `static_graph` accepts one size and has static shapes.
`tracing` converts either network to ONNX, and `graph` adds the thresholds and `calibration_graph`.
`quantization` creates an int8 copy, which `int8_validation` evaluates. `parity_check` and
`accuracy_check` compare the exported model with PyTorch, and `job` runs these steps in order.
"""

import os

# Official onnxruntime builds send telemetry to Microsoft unless this is set before the import.
os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")
