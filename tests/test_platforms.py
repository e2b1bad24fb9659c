"""Containers with limited shared memory, and platform differences of macOS and Windows."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from divalign_cli.runs import Run, format_resume_hint

NOISE_DATASET_MODULE = """
import torch

class Noise:
    def __getitem__(self, key):
        generator = torch.Generator().manual_seed(key)
        return torch.randint(256, (2_500_000,), dtype=torch.uint8, generator=generator)
"""
LOADER_SCRIPT = """
import multiprocessing, torch
from noise import Noise
from divalign_cli.errors import RunError
from divalign_cli.loading.prefetch import prefetch_items

print("started", flush=True)
items = Noise()

def check_loading(worker_count):
    with prefetch_items(items, range(12), worker_count, False) as loaded:
        is_equal = [torch.equal(item, items[key]) for key, item in enumerate(loaded)]
        print(sum(is_equal) == 12, flush=True)
"""
KILL_WORKER_SCRIPT = """
try:
    with prefetch_items(items, range(12), 1, False) as loaded:
        next(loaded)
        multiprocessing.active_children()[0].kill()
        list(loaded)
except RunError as error:
    print("was killed" in str(error))
"""
ZERO_FILE_SIZE_LIMIT_SCRIPT = """
import resource
resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))
check_loading(2)
"""


def run_script(directory, script, ulimit_command=""):
    (directory / "script.py").write_text(script)
    (directory / "noise.py").write_text(NOISE_DATASET_MODULE)
    shell_prefix = ["sh", "-c", f'{ulimit_command}; exec "$@"', "sh"] if ulimit_command else []
    command = [*shell_prefix, sys.executable, directory / "script.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    return result.stdout.split(), result.stderr


@pytest.mark.skipif(sys.platform != "linux", reason="needs file-backed shared memory (/dev/shm)")
def test_loading_falls_back_without_shared_memory(tmp_path):
    """A file size limit simulates a full /dev/shm without affecting other processes."""
    script = LOADER_SCRIPT + "check_loading(2)" + KILL_WORKER_SCRIPT + ZERO_FILE_SIZE_LIMIT_SCRIPT
    stdout_words, stderr = run_script(tmp_path, script, "ulimit -f 2000")
    assert stdout_words == ["started", "True", "True", "True"]
    assert (stderr.count("--shm-size"), "Traceback" in stderr) == (1, False), stderr


def test_spawned_workers_do_not_reimport_main_script(tmp_path):
    start_method = "forkserver" if os.name == "posix" else "spawn"
    script = (
        LOADER_SCRIPT
        + f"multiprocessing.set_start_method({start_method!r}, force=True)\ncheck_loading(1)"
    )
    assert run_script(tmp_path, script)[0] == ["started", "True"]


@pytest.mark.parametrize(
    ("platform", "directory", "expected_argument"),
    [
        ("win32", r"runs\night-2", r"runs\night-2"),
        ("win32", r"C:\My runs\night", r'"C:\My runs\night"'),
        ("win32", "R&D", '"R&D"'),
        ("linux", "my $runs", "'my $runs'"),
    ],
)
def test_resume_hint_uses_platform_shell_quoting(
    monkeypatch, platform, directory, expected_argument
):
    run = Run(Path(directory))
    monkeypatch.setattr(sys, "platform", platform)
    assert format_resume_hint(run).endswith(f"--out {expected_argument}")
