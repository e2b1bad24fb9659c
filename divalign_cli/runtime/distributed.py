"""Ranks and collectives under `torchrun`. With a world size of 1, no process group is created.

All ranks must call the collectives in the same order. torch is imported only if the world size
exceeds 1.
"""

import atexit
import os
from collections.abc import Callable
from datetime import timedelta
from functools import cache
from typing import Any

from divalign_cli.errors import InputError, RunError

# Long, because the other ranks wait while rank 0 validates a large dataset.
_PROCESS_GROUP_TIMEOUT = timedelta(hours=6)


def get_world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def get_rank() -> int:
    return int(os.environ["RANK"]) if get_world_size() > 1 else 0


def get_local_rank() -> int:
    return int(os.environ.get("LOCAL_RANK", 0)) if get_world_size() > 1 else 0


def get_local_world_size() -> int:
    """Return the number of ranks on this host, which share its cores and memory."""
    return int(os.environ.get("LOCAL_WORLD_SIZE", 1)) if get_world_size() > 1 else 1


def is_rank_zero() -> bool:
    """Return whether this is rank 0, the only rank that writes files and prints results."""
    return get_rank() == 0


def get_rank_shard() -> slice:
    """Return this rank's slice of a list. Unlike `DistributedSampler`, it adds no duplicates."""
    return slice(get_rank(), None, get_world_size())


@cache
def init_distributed() -> Any:
    """Initialize the process group once, and return the `torch.distributed` module."""
    import torch
    from torch import distributed

    if not distributed.is_initialized():
        use_nccl = torch.cuda.is_available() and distributed.is_nccl_available()
        distributed.init_process_group(
            "cpu:gloo,cuda:nccl" if use_nccl else "gloo", timeout=_PROCESS_GROUP_TIMEOUT
        )
        atexit.register(distributed.destroy_process_group)
    return distributed


def skip_process_group_cleanup() -> None:
    """Unregister the `destroy_process_group` exit handler after an error.

    The handler deadlocks while other ranks wait for this one in a collective.
    """
    if init_distributed.cache_info().currsize:
        atexit.unregister(init_distributed().destroy_process_group)


def all_gather_values[Value](value: Value) -> list[Value]:
    """Return the `value` of every rank, in rank order."""
    values = [value] * get_world_size()
    if get_world_size() > 1:
        init_distributed().all_gather_object(values, value)
    return values


def run_on_rank_zero[Value](function: Callable[[], Value]) -> Value:
    """Call `function` on rank 0 only, and broadcast its result to all ranks.

    An `InputError`, `RunError` or `OSError` from `function` is raised on all ranks.
    """
    if get_world_size() == 1:
        return function()
    result_and_error: list[Any] = [None, None]
    if is_rank_zero():
        try:
            result_and_error[0] = function()
        except (InputError, RunError, OSError) as error:
            result_and_error[1] = error
    init_distributed().broadcast_object_list(result_and_error)
    if result_and_error[1]:
        raise result_and_error[1]
    return result_and_error[0]


def all_reduce_any(flag: bool) -> bool:
    """Return whether `flag` is true on any rank. It reduces a CPU tensor, avoiding a GPU sync."""
    if get_world_size() == 1:
        return flag
    import torch

    flag_sum = torch.tensor(int(flag))
    init_distributed().all_reduce(flag_sum)
    return bool(flag_sum)
