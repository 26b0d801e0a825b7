"""What the C++ module asks of Python."""

from typing import NoReturn

import torch
import torch.distributed as dist

from .. import _errors


class StartError(_errors.StartError, dist.DistStoreError):
    """Ranks that fail to meet raise both what rankwise does and what Gloo does."""


def throw(kind: str, text: bytes, ranks: bytes) -> NoReturn:
    error = StartError if kind == "StartError" else getattr(_errors, kind)
    raise error(text.decode(errors="replace"), map(int, ranks.split()))


def stream_handle(stream_id: int, device_index: int, device_type: int) -> int:
    found = torch.cuda.Stream(
        stream_id=stream_id, device_index=device_index, device_type=device_type
    )
    return int(found.cuda_stream)
