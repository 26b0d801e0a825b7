"""Makes backends. They are C++, in `native/`."""

import ctypes
import functools
import logging
import os
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import Backend, HashStore

from .._ending import close_at_exit
from . import _building

NAME, GLOO = "rankwise", "gloo"
CPU = torch.device("cpu")


class AllGroups:
    """What the end of the program sees of them."""

    def interrupt(self, reason: str) -> None:
        torch.ops.rankwise.interrupt_all(reason)

    def release(self) -> None:
        torch.ops.rankwise.close_all()


ALL_GROUPS = AllGroups()


@functools.cache
def operators() -> Any:
    """Loads the module for this PyTorch, and first compiles it if there is none."""
    ctypes.CDLL(str(_building.LIBRARY))
    ctypes.CDLL(str(_building.find_or_compile()))
    return torch.ops.rankwise


def create(name: str, options: Any, _backend_options: object = None) -> Backend:
    """Joins the job of the first of our groups that has all its ranks, or else starts one.

    PyTorch lists its groups in the order of their making, so all members choose the same.
    """
    native, ranks = operators(), options.global_ranks_in_group
    close_at_exit(ALL_GROUPS)
    if name == GLOO and options.group_rank == 0:
        announce_replacement()
    holder: Any = dist.ProcessGroup(options.store, options.group_rank, options.group_size)
    given = holder.boxed(), name, milliseconds(options.timeout)
    groups = dist.distributed_c10d._world.pg_group_ranks.items() if ranks else ()
    parents = (
        (hold(backend), [members[it] for it in ranks])
        for group, members in groups
        if all(it in members for it in ranks)
        for backend in ours_in(group).values()
    )
    parent = next(parents, None)
    if parent is None or not native.join_within(*given, *parent):
        native.join(*given, settings(options))
    backend: Backend = holder._get_backend(CPU)
    return backend


@functools.cache
def announce_replacement() -> None:
    logging.getLogger(NAME).warning('rankwise stands in for "gloo", as RANKWISE_REPLACE asks')


def settings(options: Any) -> list[str]:
    def variable(name: str) -> str:
        return os.environ.get(f"RANKWISE_{name}", "").strip().strip("\"'")

    chosen = [f"GPU_WATCHDOG={variable('GPU_WATCHDOG') or 'on'}"]
    if options.timeout > timedelta(0):
        chosen.append(f"TIMEOUT={options.timeout.total_seconds():.3f}")
    if variable("TRACE") and options.global_ranks_in_group:
        chosen.append(f"TRACE={variable('TRACE')}.group-{options.group_id}")
    return chosen


def milliseconds(time: timedelta) -> int:
    return round(time / timedelta(milliseconds=1))


def is_ours(backend: object) -> bool:
    # Python has no class for it but the base.
    return type(backend) is Backend and backend.name() in (NAME, GLOO)


def ours_in(group: Any) -> dict[torch.device, Backend]:
    """By device. `TORCH_DISTRIBUTED_DEBUG=DETAIL` wraps each."""
    backends = ((it, group._get_backend(it)) for it in group._device_types)
    unwrapped = ((device, getattr(it, "wrapped_pg", it)) for device, it in backends)
    return {device: it for device, it in unwrapped if is_ours(it)}


def hold(backend: Backend) -> object:
    """The form in which the module's operators take it."""
    holder: Any = dist.ProcessGroup(HashStore(), backend.rank(), backend.size())
    holder._register_backend(CPU, dist.ProcessGroup.BackendType.CUSTOM, backend)
    return holder.boxed()
