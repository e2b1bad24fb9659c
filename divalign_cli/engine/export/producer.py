"""The mark by which `export` recognises the files that it may replace."""

from pathlib import Path

PRODUCER_NAME = "divalign"


def is_exported_model(path: Path) -> bool:
    """Return whether `path` is an ONNX model that `export` wrote."""
    import onnx
    from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

    try:
        model = onnx.load_model_from_string(path.read_bytes())
    except DecodeError:
        return False
    # An int8 export may name onnxruntime's quantiser as its producer.
    is_int8_export = model.graph.name == PRODUCER_NAME and any(
        (entry.key, entry.value) == ("precision", "int8") for entry in model.metadata_props
    )
    return model.producer_name == PRODUCER_NAME or is_int8_export
