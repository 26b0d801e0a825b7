"""Times `torch.distributed` on f32, with the arguments and output of `mpi_bench.c`.

    torch_bench.py BACKEND all_reduce|ddp_step BYTES[,BYTES]... [fresh] [bind]

An all-reduce is always in place. The bytes of a DDP step are those of its gradients.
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

BATCHES = 5
BATCH_SECONDS = 0.03
# A layer of this width has 3 MiB of weights.
WIDTH, LAYER_BYTES = 256, 3 << 20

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


def all_reduce(size: int) -> tuple[Step, Step]:
    tensor = torch.ones(size // 4)
    dist.all_reduce(tensor)
    assert bool((tensor == dist.get_world_size()).all())
    # Sums of zeros stay finite, however many there are.
    tensor.zero_()
    return lambda: dist.all_reduce(tensor), tensor.zero_


def ddp_step(size: int) -> tuple[Step, None]:
    """Forward, backward and update of a transformer, on one text of 32 tokens a rank."""
    layer = nn.TransformerEncoderLayer(WIDTH, 4, 4 * WIDTH, dropout=0, batch_first=True)
    encoder = nn.TransformerEncoder(layer, max(size // LAYER_BYTES, 1), enable_nested_tensor=False)
    model = nn.parallel.DistributedDataParallel(encoder)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)
    tokens, targets = torch.randn(2, 1, 32, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        nn.functional.mse_loss(model(tokens), targets).backward()
        optimizer.step()

    return step, None


def main(backend: str, workload: str, sizes: str, *options: str) -> None:
    if "bind" in options:
        cores = sorted(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {cores[int(os.environ["LOCAL_RANK"]) % len(cores)]})
    torch.set_num_threads(1)
    if backend == "rankwise":
        importlib.import_module("rankwise.torch")
    dist.init_process_group(backend)
    for size in map(int, sizes.split(",")):
        call, refill = {"all_reduce": all_reduce, "ddp_step": ddp_step}[workload](size)
        refill = refill if "fresh" in options else None
        batch(call, refill, 2)
        calls = min(max(int(BATCH_SECONDS / batch(call, refill, 2)), 2), 2000)
        median = statistics.median(batch(call, refill, calls) for _ in range(BATCHES))
        if dist.get_rank() == 0:
            print(f"{workload},{dist.get_world_size()},{size},{median * 1e6:.3f}", flush=True)
    dist.destroy_process_group()


main(*sys.argv[1:])
