"""Training survives signals, a full disk and corrupt files without losing its checkpoint."""

import json
import multiprocessing
import random
import resource
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path
from subprocess import PIPE

import pytest
import torch
from tiny import (
    METHODS,
    format_set_options,
    has_same_weights,
    make_tiny_cli_options,
    make_tiny_robust_overrides,
)

from divalign_cli.engine.weights import load_checkpoint
from divalign_cli.loading.prefetch import prefetch_items

STEP_COUNT = 29


@pytest.fixture(scope="module")
def run_interrupted():
    """Yield a function that runs a command, signals it at `step`, and returns (status, output)."""
    program = [sys.executable, Path(__file__).with_name("interrupting.py")]
    with subprocess.Popen(program, stdin=PIPE, stdout=PIPE, text=True) as server:

        def run_until_signal(arguments, step, signal_number, signal_target="job", delay=0):
            request = [
                str(Path.cwd()),
                list(map(str, arguments)),
                step,
                signal_number,
                signal_target,
                delay,
            ]
            print(json.dumps(request), file=server.stdin, flush=True)
            return int(server.stdout.readline()), Path("output").read_text()

        yield run_until_signal


def build_train_arguments(squares, *options, **changes):
    overrides = {"train__steps": STEP_COUNT, "train__checkpoint_every": 1} | changes
    return ["train", "--train", squares["dusk"], *make_tiny_cli_options(**overrides), *options]


@pytest.mark.parametrize("method", [*METHODS, "robust"])
def test_resume_after_sigkill_gives_identical_weights(cli, run_interrupted, squares, method):
    family = "faster-rcnn" if method == "divalign" else "fcos"
    arguments = build_train_arguments(squares, "--method", method, model__detector=family)
    if method == "robust":
        overrides = make_tiny_robust_overrides(Path.cwd()) | {
            "train.steps": STEP_COUNT,
            "train.checkpoint_every": 1,
        }
        arguments = ["train", "--train", squares["dusk"], *format_set_options(overrides)]
    if method in ("channel-align", "self-train", "robust"):
        arguments += ["--val", squares["val"], "--unlabelled", squares["train"]]
    rng = random.Random(method)
    for step in (1, 10):
        resume_arguments, delay = [*arguments, "--out", "run", "--resume"], rng.uniform(0.001, 0.04)
        status, output = run_interrupted(resume_arguments, step, signal.SIGKILL, delay=delay)
        assert status == -signal.SIGKILL, output
    assert "Continuing after step" in cli("train", "--resume", "--out", "run").stderr
    assert cli(*arguments, "--out", "uninterrupted").exit_code == 0
    assert has_same_weights("run", "uninterrupted")
    lines = Path("run/log.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in lines] == [1, 10, 20, STEP_COUNT]
    assert not list(Path("run").glob(".*partial*"))


@pytest.mark.parametrize(
    "signal_number", [signal.SIGINT, signal.SIGTERM], ids=["ctrl-c", "sigterm"]
)
def test_signal_to_process_group_saves_checkpoint_and_exits(
    cli, run_interrupted, squares, signal_number
):
    arguments = build_train_arguments(squares, train__checkpoint_every=0, train__workers=1)
    status, output = run_interrupted([*arguments, "--out", "run"], 1, signal_number)
    step = load_checkpoint(Path("run/checkpoint.pt"))["step"]
    assert (status, f"saved after step {step}." in output, "Traceback" in output) == (
        130,
        True,
        False,
    )

    assert "--resume" in cli("eval", "run").stderr
    changed = cli("train", "--resume", "--out", "run", "--set", "train.lr=0.5")
    assert (changed.exit_code, "train.lr was" in changed.stderr) == (2, True)
    assert cli("train", "--resume", "--out", "run").exit_code == 0
    assert cli(*arguments, "--out", "uninterrupted").exit_code == 0
    assert has_same_weights("run", "uninterrupted")


def test_killed_loader_worker_reports_error_and_preserves_checkpoint(cli, run_interrupted, squares):
    arguments = build_train_arguments(squares, "--out", "run", train__workers=2)
    status, output = run_interrupted(arguments, 10, signal.SIGKILL, "worker")
    assert (status, "train.workers=0" in output, "Traceback" in output) == (1, True, False), output
    assert load_checkpoint(Path("run/checkpoint.pt"))["step"] >= 9


@pytest.fixture
def checkpoint_path(cli, run_interrupted, squares):
    """Interrupt a training in the directory `run`, and return its checkpoint path."""
    assert (
        run_interrupted(build_train_arguments(squares, "--out", "run"), 1, signal.SIGTERM)[0] == 130
    )
    return Path("run/checkpoint.pt")


@contextmanager
def limit_file_size(max_bytes):
    """Make writes beyond `max_bytes` fail, to simulate a full disk."""
    original_limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (max_bytes, original_limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, original_limits)


def test_full_disk_reports_error_and_preserves_checkpoint(cli, checkpoint_path):
    original_checkpoint = checkpoint_path.read_bytes()
    with limit_file_size(len(original_checkpoint) // 2):
        result = cli("train", "--resume", "--out", "run")
    assert (result.exit_code, "checkpoint.pt" in result.stderr) == (1, True)
    assert checkpoint_path.read_bytes() == original_checkpoint
    assert not list(Path("run").glob(".*partial*"))
    assert cli("train", "--resume", "--out", "run").exit_code == 0


@pytest.mark.parametrize("consumed_count", [0, 1, 8])
def test_loader_workers_exit_cleanly_on_context_exit(consumed_count):
    with prefetch_items(torch.arange(8), range(8), 2, False) as items:
        workers = multiprocessing.active_children()
        assert [next(items).item() for _ in range(consumed_count)] == list(range(consumed_count))
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_loader_worker_exception_keeps_traceback_and_stops_workers():
    with pytest.raises(IndexError, match="Traceback"):  # noqa: PT012, SIM117
        with prefetch_items(torch.arange(2), range(8), 2, False) as items:
            workers = multiprocessing.active_children()
            list(items)
    assert [worker.exitcode for worker in workers] == [0, 0]


def test_corrupt_checkpoint_reports_error_and_is_not_modified(cli, checkpoint_path):
    original_bytes = checkpoint_path.read_bytes()
    middle = len(original_bytes) // 2
    bit_flipped_bytes = (
        original_bytes[:middle]
        + bytes(byte ^ 1 for byte in original_bytes[middle : middle + 999])
        + original_bytes[middle + 999 :]
    )
    for corrupt_bytes in (b"", original_bytes[:middle], bit_flipped_bytes):
        checkpoint_path.write_bytes(corrupt_bytes)
        result = cli("train", "--resume", "--out", "run")
        assert (result.exit_code, "checkpoint.pt is damaged" in result.stderr) == (2, True)
        assert checkpoint_path.read_bytes() == corrupt_bytes


def test_resume_rejects_corrupt_log_and_allows_precision_change(cli, checkpoint_path):
    resume_arguments, log_path = ["train", "--resume", "--out", "run"], Path("run/log.jsonl")
    original_text = log_path.read_text()
    log_path.write_text("\0\0\n" + original_text)
    assert "log.jsonl is damaged" in cli(*resume_arguments).stderr
    log_path.write_text(original_text + '{"step": 2')
    assert " in bf16" in cli(*resume_arguments, "--set", "train.precision=bf16").stderr
    assert Path("run/scores.json").exists()


def test_loading_checkpoint_executes_no_code(cli, checkpoint_path):
    class PicklePayload:
        def __reduce__(self):
            return Path.touch, (Path("payload-executed"),)

    torch.save({"step": PicklePayload()}, checkpoint_path)
    assert cli("train", "--resume", "--out", "run").exit_code == 2
    assert not Path("payload-executed").exists()


@pytest.mark.parametrize("family", ["fcos", "mask-rcnn", "task-aligned"])
def test_divergence_names_the_step_and_keeps_the_last_good_checkpoint(cli, squares, family):
    diverging_overrides = {"train__lr": 1e12, "train__optimizer": "sgd", "train__clip_norm": 0}
    result = cli(
        *build_train_arguments(
            squares, "--out", "run", model__detector=family, **diverging_overrides
        )
    )
    state = load_checkpoint(Path("run/checkpoint.pt"))
    assert (result.exit_code, f"not finite at step {state['step'] + 1}." in result.stderr) == (
        1,
        True,
    )
    assert all(value.isfinite().all() for value in state["objective"].values())
    assert not Path("run/model.safetensors").exists()
