"""Gives PyTorch the backend: under its own name, and if asked under Gloo's too."""

import functools

import torch.distributed as dist

from . import _before_2_14
from ._backend import GLOO, NAME, create
from ._building import check_release, release


@functools.cache
def register() -> None:
    """Registers the backend, unless that is done. PyTorch calls it through the entry point."""
    check_release()
    creator = functools.partial(create, NAME)
    dist.Backend.register_backend(NAME, creator, extended_api=True, devices=["cpu", "cuda"])
    if release() < (2, 14):
        _before_2_14.admit_backend()


@functools.cache
def replace_gloo() -> None:
    """Has each request for "gloo" get rankwise, which then answers to that name."""
    creator = functools.partial(create, GLOO)
    if release() < (2, 14):
        _before_2_14.replace_gloo(creator)
    else:
        devices, kind = dist.Backend.backend_capability[GLOO], dist.Backend.backend_type_map[GLOO]
        dist.Backend.register_backend(GLOO, creator, True, devices, _backend_type=kind)
