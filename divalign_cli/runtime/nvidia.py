"""Diagnostics for an NVIDIA GPU that the installed PyTorch build cannot use."""

import logging
import os
import re
import subprocess
from functools import cache

import torch

_REINSTALL_COMMAND = (
    "pip install --force-reinstall {} torchvision --index-url https://download.pytorch.org/whl/{}"
)
_INSTALL_CUDA_12_COMMAND = _REINSTALL_COMMAND.format('"torch<2.15"', "cu126")
_INSTALL_CUDA_13_COMMAND = _REINSTALL_COMMAND.format("torch", "cu130")
_CUDA_13_MIN_CAPABILITY = (7, 5)
_CUDA_13_MIN_DRIVER = 580
_log = logging.getLogger(__name__)


def diagnose_cuda_device(device_index: int) -> str | None:
    """Return why PyTorch cannot use GPU `device_index`, and how to fix that.

    Return None if the GPU is usable or does not exist.
    """
    if not torch.cuda.is_available():
        are_gpus_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
        return None if are_gpus_hidden else _diagnose_undetected_gpu()
    # `torch.version.cuda` is None in ROCm builds.
    if not torch.version.cuda or device_index >= torch.cuda.device_count():
        return None
    major, minor = capability = torch.cuda.get_device_capability(device_index)
    # A cubin (sm_*) runs on later GPUs of its major version, and PTX (compute_*) on all later GPUs.
    for code_type, *digits in re.findall(
        r"(sm|compute)_(\d+)(\d)", str(torch.cuda.get_arch_list())
    ):
        compiled_capability = tuple(map(int, digits))
        if compiled_capability <= capability and (
            code_type == "compute" or compiled_capability[0] == major
        ):
            return None
    gpu_name = torch.cuda.get_device_name(device_index)
    is_legacy_gpu = capability < _CUDA_13_MIN_CAPABILITY
    return (
        f"PyTorch {torch.__version__} has no kernels for the {gpu_name}, "
        f"whose compute capability is {major}.{minor}. To use it, run "
        f"`{_INSTALL_CUDA_12_COMMAND if is_legacy_gpu else _INSTALL_CUDA_13_COMMAND}`."
    )


@cache
def warn_cpu_fallback(reason: str) -> None:
    _log.warning("Running on the CPU. %s", reason)


def _diagnose_undetected_gpu() -> str | None:
    """Query nvidia-smi for a GPU that PyTorch does not detect, and return the cause and fix."""
    query = ["nvidia-smi", "--query-gpu=name,driver_version,compute_cap", "--format=csv,noheader"]
    try:
        query_result = subprocess.run(query, capture_output=True, errors="replace", timeout=10)
    except OSError, subprocess.TimeoutExpired:
        return None
    if not (gpu_match := re.match(r"(.+), (\d+)[\d.]*, (\d+)\.(\d+)", query_result.stdout)):
        first_line = query_result.stdout.strip().partition("\n")[0]
        if query_result.returncode in (6, 9):  # no GPU or no loaded driver, as on a login node
            return None
        return (
            f'PyTorch finds no GPU, and nvidia-smi says "{first_line}". Update the NVIDIA driver.'
        )
    gpu_name = gpu_match[1]
    driver_version = int(gpu_match[2])
    capability = (int(gpu_match[3]), int(gpu_match[4]))
    supports_cuda_13 = (
        driver_version >= _CUDA_13_MIN_DRIVER and capability >= _CUDA_13_MIN_CAPABILITY
    )
    if not torch.version.cuda:
        command = _INSTALL_CUDA_13_COMMAND if supports_cuda_13 else _INSTALL_CUDA_12_COMMAND
        return (
            f"PyTorch {torch.__version__} was built without CUDA, so it cannot use the {gpu_name}. "
            f"To use it, run `{command}`."
        )
    return (
        f"PyTorch {torch.__version__} cannot start CUDA {torch.version.cuda} on the {gpu_name} "
        f"with driver {driver_version}. "
        + (
            "Check CUDA_VISIBLE_DEVICES, or restart the machine."
            if supports_cuda_13
            else f"To use it, run `{_INSTALL_CUDA_12_COMMAND}`."
        )
    )
