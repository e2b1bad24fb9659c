"""Read and write a run's weights and checkpoints. Loading executes no code from the files."""

import io
import pickle
import zlib
from pathlib import Path
from typing import Any
from zipfile import BadZipFile, ZipFile

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from divalign_cli.detectors import Detector, build_detector
from divalign_cli.errors import InputError
from divalign_cli.runs import Run
from divalign_cli.runs.migrations import upgrade_weights_metadata
from divalign_cli.runtime.devices import select_device, select_precision
from divalign_cli.runtime.files import write_atomically


def save_weights(detector: Detector, path: Path) -> None:
    # safetensors rejects channels-last strides.
    tensors = {name: value.cpu().contiguous() for name, value in detector.state_dict().items()}
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(save(tensors, {"crc32": _compute_checksum(tensors)}))


def read_weights(run: Run) -> dict[str, Tensor]:
    """Read the run's state dict and verify it against the checksum in the file's metadata."""
    try:
        with safe_open(run.weights_path, "pt") as file:
            names, metadata = file.keys(), file.metadata()
            tensors = {name: file.get_tensor(name) for name in names}
        checksum = _compute_checksum(tensors)
        if upgrade_weights_metadata(metadata, checksum)["crc32"] != checksum:
            raise SafetensorError("its values do not match their checksum")
    except SafetensorError as error:
        raise InputError(f"{run.weights_path} is damaged: {error}. Copy the run again.") from error
    return tensors


def _compute_checksum(tensors: dict[str, Tensor]) -> str:
    checksum = 0
    for name, value in sorted(tensors.items()):
        checksum = zlib.crc32(f"{name} {value.dtype} {tuple(value.shape)}".encode(), checksum)
        checksum = zlib.crc32(value.flatten().view(torch.uint8).numpy().data, checksum)
    return f"{checksum:08x}"


def select_inference_device_and_precision(run: Run, device: str) -> tuple[torch.device, str]:
    """Return the device and precision for inference. A run trained in fp32 stays in fp32."""
    torch_device = select_device(device)
    requested_precision = "fp32" if run.settings.train.precision == "fp32" else "auto"
    return torch_device, select_precision(torch_device, requested_precision)


@torch.inference_mode(False)  # batch norm fusion needs an autograd graph
def load_detector(run: Run, device: str, *, fp32: bool = False, **model_overrides: Any) -> Detector:
    """Load a finished run's detector in eval mode, without network access or the run's data.

    `model_overrides` replace fields of the run's `ModelSettings`.
    """
    torch_device, precision = select_inference_device_and_precision(run, device)
    model_settings = run.settings.model.model_copy(update=model_overrides)
    detector = build_detector(model_settings, len(run.record.classes), load_pretrained=False)
    try:
        detector.load_state_dict(read_weights(run))
    except RuntimeError as error:
        raise InputError(
            f"{run.weights_path} does not match {run.settings_path}: {str(error)[:300]}\n"
            "Undo the changes to its settings."
        ) from error
    detector.configure_device(torch_device, "fp32" if fp32 else precision)
    return detector.eval()


def save_checkpoint(state: dict[str, Any], path: Path) -> None:
    buffer = io.BytesIO()  # on a full disk, torch.save raises an internal error, not OSError
    torch.save(state, buffer)
    with write_atomically(path) as temporary_path:
        temporary_path.write_bytes(buffer.getvalue())


def load_checkpoint(path: Path) -> dict[str, Any]:
    try:
        with ZipFile(path) as archive:  # torch.load does not verify the archive's checksums
            if corrupt_member := archive.testzip():
                raise BadZipFile(corrupt_member)
        return torch.load(path, map_location="cpu", weights_only=True)
    except (BadZipFile, RuntimeError, pickle.UnpicklingError, EOFError, OSError) as error:
        raise InputError(
            f"{path} is damaged. Restore it, or delete it to train this run from its first step."
        ) from error
