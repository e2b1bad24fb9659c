"""Run each command from stdin in a forked process that sends a signal on logging a given step.

Signalling from the logger cannot be late on a busy machine, and forking imports torch only once.
"""

import json
import multiprocessing
import os
import sys
import threading
from importlib import import_module

from divalign_cli.cli.app import main
from divalign_cli.runs import Run


def install_signal_hook(step, signal_number, recipient, delay_seconds):
    append_log_record = Run.append_log_record

    def append_and_signal(run, log_record):
        if delay_seconds and log_record["step"] > step:
            threading.Event().wait()  # block until the timer sends the signal
        append_log_record(run, log_record)
        if log_record["step"] != step:
            return
        if recipient == "worker":
            os.kill(multiprocessing.active_children()[0].pid, signal_number)
        elif delay_seconds:
            threading.Timer(delay_seconds, os.killpg, (os.getpid(), signal_number)).start()
        else:
            os.killpg(os.getpid(), signal_number)

    Run.append_log_record = append_and_signal


if __name__ == "__main__":
    for module_name in (
        "divalign_cli.engine.training.trainer",
        "torch._dynamo",
        "torch.utils.tensorboard",
    ):
        import_module(module_name)
    for request in sys.stdin:
        directory, arguments, *signal_options = json.loads(request)
        if not (child_pid := os.fork()):
            os.setsid()
            os.chdir(directory)
            output_fd = os.open("output", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(output_fd, 1), os.dup2(output_fd, 2)
            sys.argv[1:] = arguments
            install_signal_hook(*signal_options)
            sys.exit(main())
        print(os.waitstatus_to_exitcode(os.waitpid(child_pid, 0)[1]), flush=True)
