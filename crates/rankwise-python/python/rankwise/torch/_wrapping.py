"""Changes a function of PyTorch's."""

import functools
from collections.abc import Callable
from typing import Any

import torch.distributed as dist


def wrap(owner: object, name: str, wrapper: Callable[..., Any]) -> None:
    """Has `wrapper` called in its place, with the original as its first argument."""
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapped(*arguments: Any, **keywords: Any) -> Any:
        return wrapper(original, *arguments, **keywords)

    setattr(owner, name, wrapped)
    if getattr(dist, name, None) is original:
        setattr(dist, name, wrapped)
