"""How a process group finds its communicator."""

from datetime import timedelta
from typing import Any

from .._ending import close_at_exit
from .._native import Core


class TorchStore:
    """PyTorch's store, whose own `get` would wait."""

    def __init__(self, store: Any) -> None:
        self._store = store

    def set(self, key: str, value: bytes) -> None:
        self._store.set(key, value.decode("ascii"))

    def get(self, key: str) -> bytes | None:
        return self._store.get(key) if self._store.check([key]) else None


def join(options: Any, groups: list[tuple[Core, dict[int, int]]]) -> Core:
    """Makes a subgroup of the first of `groups` that has all its ranks, or else a job of its own.

    Each of those comes with its rank for each global one. They are in the order of their making,
    so all members choose the same.
    """
    ranks: list[int] = options.global_ranks_in_group
    timeout: timedelta = options.timeout
    for parent, members in groups:
        if ranks and all(it in members for it in ranks):
            subgroup = close_at_exit(parent.subgroup([members[it] for it in ranks]))
            subgroup.set_timeout(timeout.total_seconds())
            return subgroup
    place = options.group_rank, options.group_size, TorchStore(options.store)
    suffix = f".group-{options.group_id}" if ranks else ""
    return close_at_exit(Core(place, timeout.total_seconds(), suffix))
