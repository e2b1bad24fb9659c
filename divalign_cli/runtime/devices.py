"""Selection of the device, precision, loader worker count and memory budget."""

import re
from typing import Any

import torch

from divalign_cli.errors import InputError
from divalign_cli.runtime import distributed, nvidia
from divalign_cli.runtime.cores import get_usable_core_count
from divalign_cli.runtime.device_names import check_device_name
from divalign_cli.runtime.thread_pool import initialize_thread_count

PRECISION_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# Turing GPUs without tensor cores. fp16 gains little there, and its convolutions can give NaN.
_FP16_UNSUPPORTED_GPU_PATTERN = re.compile(r"GTX 16\d\d|\b(T|MX)\d{3,4}\b")
# Only CUDA raises `OutOfMemoryError`. MPS and the CPU raise `RuntimeError` with these messages.
_OUT_OF_MEMORY_PATTERN = re.compile(
    "MPS backend out of memory|Invalid buffer size|DefaultCPUAllocator"
)


def select_device(name: str) -> torch.device:
    """Resolve the device `name`, or raise `InputError` if that device is unavailable.

    `auto` selects CUDA if it is usable, else the CPU. Under torchrun, each rank gets the GPU of its
    local rank.
    """
    check_device_name(name)
    initialize_thread_count()
    if name == "auto":
        if cuda_diagnosis := nvidia.diagnose_cuda_device(distributed.get_local_rank()):
            nvidia.warn_cpu_fallback(cuda_diagnosis)
        name = "cuda" if torch.cuda.is_available() and not cuda_diagnosis else "cpu"
    if distributed.get_local_world_size() > 1 and name not in ("cpu", "cuda"):
        raise InputError(f'Processes cannot share "{name}". Use --device cuda or --device cpu.')
    if name == "cuda" and distributed.get_world_size() > 1:
        name = f"cuda:{distributed.get_local_rank()}"
    device = torch.device(name)
    if device.type == "cuda" and (cuda_diagnosis := nvidia.diagnose_cuda_device(device.index or 0)):
        raise InputError(f"{cuda_diagnosis} Until then, use --device auto.")
    is_available = {
        "cpu": True,
        "mps": torch.backends.mps.is_available(),
        "cuda": (device.index or 0) < torch.cuda.device_count(),
    }
    if not is_available[device.type]:
        process_hint = ", and at most a process per GPU" if distributed.get_world_size() > 1 else ""
        raise InputError(f'PyTorch finds no device "{name}" here. Use --device auto{process_hint}.')
    return device


def select_precision(device: torch.device, requested_precision: str) -> str:
    """Resolve `auto` to bf16 or fp16 if `device` supports it natively, else to fp32.

    Emulated 16-bit arithmetic is slower than fp32. Other values are returned unchanged.
    """
    if requested_precision != "auto":
        return requested_precision
    if device.type == "cuda":
        major_capability = torch.cuda.get_device_capability(device)[0]
        if major_capability == 7 and not _FP16_UNSUPPORTED_GPU_PATTERN.search(
            torch.cuda.get_device_name(device)
        ):
            return "fp16"
        return "bf16" if major_capability >= 8 else "fp32"
    cpu_capabilities = torch.cpu.get_capabilities()
    has_native_bf16 = device.type == "cpu" and any(
        map(cpu_capabilities.get, ("amx_bf16", "avx512_bf16"))
    )
    return "bf16" if has_native_bf16 else "fp32"


def select_worker_count(device: torch.device) -> int:
    """Return the number of data loader workers for each process.

    On a CPU the model needs most cores; on a GPU the loader needs most of them to keep up.
    """
    core_count = get_usable_core_count() // distributed.get_local_world_size()
    if core_count <= 1:
        return 0
    return max(1, core_count // 8) if device.type == "cpu" else min(max(1, core_count - 2), 14)


def get_micro_batch_memory_budget(device: torch.device) -> float:
    """Return the memory budget of one micro-batch, in bytes.

    Large micro-batches are no faster on a CPU, so other devices get 5 GB, which fits a laptop.
    """
    if device.type == "cuda":
        return 0.6 * torch.cuda.get_device_properties(device).total_memory
    return 5e9


def is_out_of_memory(error: RuntimeError) -> bool:
    return isinstance(error, torch.OutOfMemoryError) or bool(
        _OUT_OF_MEMORY_PATTERN.search(str(error))
    )


def prepare_device(device: torch.device) -> None:
    """Set the process-wide torch state for `device`. Call it before the first forward pass."""
    if device.type == "cuda":
        _disable_tf32()
    if device.type == "cuda" and device.index is not None:
        torch.cuda.set_device(device)  # pinned memory would otherwise open a context on GPU 0
    if device.type == "cpu":
        # Setting the thread count, as `map_in_threads` does, disables MKL's dynamic threading,
        # which changes rounding. Set it up front, so that results do not depend on call order.
        torch.set_num_threads(initialize_thread_count())


def _disable_tf32() -> None:
    """Compute fp32 convolutions and matmuls with 23 mantissa bits, not TF32's 10.

    This also applies in 16-bit runs, for their fp32 fallback. cuDNN's legacy flag must agree with
    the per-operator flags, or reading it, as `torch.export` does, raises `RuntimeError`.
    """
    torch.set_float32_matmul_precision("highest")
    cudnn: Any = torch.backends.cudnn
    cudnn.allow_tf32 = False
    # Otherwise they inherit `torch.backends.fp32_precision`, which the caller may have set.
    cudnn.conv.fp32_precision = cudnn.rnn.fp32_precision = "ieee"
