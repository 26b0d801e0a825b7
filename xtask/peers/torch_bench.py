"""Times `torch.distributed` on f32, with the arguments and output of `mpi_bench.c`.

    torch_bench.py BACKEND all_reduce|ddp_step|token BYTES[,BYTES]... [fresh] [bind]

An all-reduce is always in place. The bytes of a DDP step are those of its gradients, and those of a
token those of the weights. The backend `none` leaves the workload's communication out.
"""

import importlib
import os
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.algorithms.ddp_comm_hooks.debugging_hooks import noop_hook
from torch.nn.functional import gelu, layer_norm, linear

BATCHES = 5
BATCH_SECONDS = 0.03
# A layer of this width has 3 MiB of weights.
WIDTH, LAYER_BYTES = 256, 3 << 20
GPT2_WIDTH, GPT2_HEAD, GPT2_LAYER_BYTES = 768, 64, 27 << 20

Step = Callable[[], Any]


def batch(call: Step, refill: Step | None, calls: int) -> float:
    """The slowest rank's seconds for a call."""
    dist.barrier()
    spent, start = 0.0, time.perf_counter()
    for _ in range(calls):
        if refill:
            refill()
            dist.barrier()
            start = time.perf_counter()
        call()
        if refill:
            spent += time.perf_counter() - start
    slowest = torch.tensor((spent or time.perf_counter() - start) / calls, dtype=torch.float64)
    dist.all_reduce(slowest, dist.ReduceOp.MAX)
    return float(slowest)


def all_reduce(size: int, _communicates: bool) -> tuple[Step, Step]:
    tensor = torch.ones(size // 4)
    dist.all_reduce(tensor)
    assert bool((tensor == dist.get_world_size()).all())
    # Sums of zeros stay finite, however many there are.
    tensor.zero_()
    return lambda: dist.all_reduce(tensor), tensor.zero_


def ddp_step(size: int, communicates: bool) -> tuple[Step, None]:
    """Forward, backward and update of a transformer, on one text of 32 tokens a rank."""
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, max(size // LAYER_BYTES, 1), enable_nested_tensor=False)
    model = nn.parallel.DistributedDataParallel(encoder)
    if not communicates:
        model.register_comm_hook(None, noop_hook)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    tokens, targets = torch.randn(2, 1, 32, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(tokens), targets).backward()
        optimizer.step()

    return step, None


def token(size: int, communicates: bool) -> tuple[Step, None]:
    """One token from layers like GPT-2's, whose heads and hidden units the ranks share."""
    part, context = GPT2_WIDTH // dist.get_world_size(), 128
    shapes = [
        (3 * part, GPT2_WIDTH),
        (GPT2_WIDTH, part),
        (4 * part, GPT2_WIDTH),
        (GPT2_WIDTH, 4 * part),
    ]
    layers = [
        [torch.randn(it) / GPT2_WIDTH for it in shapes]
        for _ in range(size // GPT2_LAYER_BYTES or 1)
    ]
    keys, values = torch.randn(2, len(layers), 1, part // GPT2_HEAD, context, GPT2_HEAD)

    def combined(partial: torch.Tensor) -> torch.Tensor:
        if communicates:
            dist.all_reduce(partial)
        return partial

    @torch.inference_mode()
    def step() -> None:
        x = torch.ones(1, GPT2_WIDTH)
        for (project, mix, up, down), key, value in zip(layers, keys, values, strict=True):
            query, *new = linear(layer_norm(x, [GPT2_WIDTH]), project).view(3, 1, -1, 1, GPT2_HEAD)
            key.data[:, :, -1:], value.data[:, :, -1:] = new
            attended = nn.functional.scaled_dot_product_attention(query, key, value)
            x = x + combined(linear(attended.view(1, part), mix))
            x = x + combined(linear(gelu(linear(layer_norm(x, [GPT2_WIDTH]), up)), down))

    return step, None


def main(backend: str, workload: str, sizes: str, *options: str) -> None:
    if "bind" in options:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["LOCAL_RANK"]) % len(cores)]})
    torch.set_num_threads(1)
    if backend != "gloo":
        importlib.import_module("rankwise.torch")
    dist.init_process_group("rankwise" if backend == "none" else backend)
    prepare = {"all_reduce": all_reduce, "ddp_step": ddp_step, "token": token}[workload]
    for size in map(int, sizes.split(",")):
        call, refill = prepare(size, backend != "none")
        refill = refill if "fresh" in options else None
        batch(call, refill, 2)
        calls = min(max(int(BATCH_SECONDS / batch(call, refill, 2)), 2), 2000)
        median = statistics.median(batch(call, refill, calls) for _ in range(BATCHES))
        if dist.get_rank() == 0:
            print(f"{workload},{dist.get_world_size()},{size},{median * 1e6:.3f}", flush=True)
    dist.destroy_process_group()


main(*sys.argv[1:])
