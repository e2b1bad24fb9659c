"""State that outlives a call: child processes, torch's thread count and TF32 flags."""

import os
import select
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest
import torch

from divalign_cli.runtime.devices import prepare_device
from divalign_cli.runtime.thread_pool import map_in_threads

LOADER_PROGRAM = """
import os, signal
from divalign_cli.loading.prefetch import prefetch_items

with prefetch_items(range(100), range(100), worker_count=2, pin_memory=False) as items:
    print(next(items), next(items), flush=True)
    os.kill(os.getpid(), signal.SIGKILL)
"""


@pytest.mark.skipif(sys.platform == "win32", reason="needs process groups")
def test_loader_processes_exit_after_sigkill_of_main_process():
    arguments = [sys.executable, "-c", LOADER_PROGRAM]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, start_new_session=True) as process:
        try:
            assert process.stdout.readline() == b"0 1\n"
            # The workers and the forkserver inherit stdout, so EOF means that all have exited.
            assert select.select([process.stdout], [], [], 60)[0]
            assert process.stdout.read() == b""
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def test_overlapping_calls_preserve_thread_count():
    original_count = torch.get_num_threads()
    first_started, second_started, first_finished = (threading.Event() for _ in range(3))

    def run_call(started, resume):
        def wait_in_worker(_):
            started.set()
            assert resume.wait(60)
            return torch.get_num_threads()

        return list(map_in_threads(wait_in_worker, range(2))), torch.get_num_threads()

    torch.set_num_threads(4)
    try:
        with ThreadPoolExecutor(2) as pool:
            first = pool.submit(run_call, first_started, second_started)
            assert first_started.wait(60)
            second = pool.submit(run_call, second_started, first_finished)
            first.add_done_callback(lambda _: first_finished.set())
            assert first.result() == second.result() == ([2, 2], 4)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(torch.get_num_threads).result() == 4
    finally:
        torch.set_num_threads(original_count)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("inherited_precision", ["none", "tf32"])
def test_cuda_device_disables_tf32(inherited_precision):
    backends = torch.backends
    backends.cudnn.allow_tf32 = True  # torch's default
    torch.set_float32_matmul_precision("high")
    with backends.flags(fp32_precision=inherited_precision):
        prepare_device(torch.device("cuda"))
        assert backends.cudnn.conv.fp32_precision == backends.cuda.matmul.fp32_precision == "ieee"
        # These getters raise if the legacy and per-operator flags disagree.
        assert not backends.cudnn.allow_tf32
        assert not backends.cuda.matmul.allow_tf32
