"""Device and precision selection, with mocked GPUs and a stub nvidia-smi."""

import logging
import os

import pytest
import torch

from divalign_cli.errors import InputError
from divalign_cli.runtime import nvidia
from divalign_cli.runtime.devices import select_device, select_precision

CUDA_13_ARCHITECTURES = ["sm_75", "sm_80", "sm_86", "sm_90", "sm_100", "sm_120"]
CUDA_12_ARCHITECTURES = ["sm_50", "sm_60", "sm_70", "sm_75", "sm_80", "sm_86", "sm_90a"]


@pytest.fixture
def captured_log(caplog, monkeypatch):
    nvidia.warn_cpu_fallback.cache_clear()
    monkeypatch.setattr(logging.getLogger("divalign_cli"), "propagate", True)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    return caplog


def mock_gpu(monkeypatch, name, capability, architectures=CUDA_13_ARCHITECTURES):
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "get_arch_list", lambda: architectures)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: name)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)


@pytest.mark.parametrize(
    ("name", "capability", "expected_precision"),
    [
        ("NVIDIA GeForce GTX 1080", (6, 1), "fp32"),
        ("Tesla V100-SXM2-16GB", (7, 0), "fp16"),
        ("Tesla T4", (7, 5), "fp16"),
        ("Quadro RTX 4000", (7, 5), "fp16"),
        ("NVIDIA GeForce GTX 1660 Ti", (7, 5), "fp32"),
        ("NVIDIA T400 4GB", (7, 5), "fp32"),
        ("Quadro T2000", (7, 5), "fp32"),
        ("NVIDIA RTX A1000", (8, 6), "bf16"),
    ],
)
def test_auto_precision_matches_gpu_support(monkeypatch, name, capability, expected_precision):
    mock_gpu(monkeypatch, name, capability)
    assert select_precision(torch.device("cuda"), "auto") == expected_precision
    assert select_precision(torch.device("cuda"), "fp16") == "fp16"


@pytest.mark.parametrize(
    ("capability", "architectures", "expected_wheel"),
    [
        ((6, 1), CUDA_13_ARCHITECTURES, "cu126"),
        ((7, 0), CUDA_13_ARCHITECTURES, "cu126"),
        ((12, 0), CUDA_12_ARCHITECTURES, "cu130"),
        ((6, 1), CUDA_12_ARCHITECTURES, None),
        ((8, 9), CUDA_13_ARCHITECTURES, None),
        ((12, 1), CUDA_13_ARCHITECTURES, None),
        ((12, 0), [*CUDA_12_ARCHITECTURES, "compute_90"], None),
    ],
)
def test_gpu_is_selected_only_if_torch_has_compatible_kernels(
    monkeypatch, captured_log, capability, architectures, expected_wheel
):
    mock_gpu(monkeypatch, "Some Card", capability, architectures)
    assert [select_device("auto").type for _ in range(2)] == [
        "cpu" if expected_wheel else "cuda"
    ] * 2
    assert [expected_wheel in message for message in captured_log.messages] == [True] * bool(
        expected_wheel
    )
    if expected_wheel:
        with pytest.raises(InputError, match=f"Some Card.*{expected_wheel}"):
            select_device("cuda")


@pytest.mark.skipif(os.name != "posix", reason="the nvidia-smi stub is a shell script")
@pytest.mark.parametrize(
    ("cuda_version", "smi_output", "exit_code", "expected_fragments"),
    [
        (None, "RTX 4070, 581.29, 8.9", 0, ["without CUDA", "RTX 4070", "cu130"]),
        (None, "GTX 1060, 581.29, 6.1", 0, ["without CUDA", "cu126"]),
        ("13.0", "RTX 3090, 535.183.01, 8.6", 0, ["driver 535", "cu126"]),
        ("13.0", "Driver/library version mismatch", 18, ["mismatch", "Update the NVIDIA driver"]),
        ("13.0", "No devices were found", 6, []),
    ],
    ids=["windows-wheel", "windows-wheel-old-gpu", "old-driver", "broken-driver", "no-gpu"],
)
def test_warns_about_gpu_that_torch_does_not_detect(
    monkeypatch, tmp_path, captured_log, cuda_version, smi_output, exit_code, expected_fragments
):
    (tmp_path / "nvidia-smi").write_text(f"#!/bin/sh\necho '{smi_output}'\nexit {exit_code}\n")
    (tmp_path / "nvidia-smi").chmod(0o700)
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(torch.version, "cuda", cuda_version)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with monkeypatch.context() as patch:
        patch.setenv("CUDA_VISIBLE_DEVICES", "")
        assert (select_device("auto").type, captured_log.messages) == ("cpu", [])
    assert select_device("auto").type == "cpu"
    assert len(captured_log.messages) == bool(expected_fragments)
    assert all(fragment in captured_log.text for fragment in expected_fragments)
