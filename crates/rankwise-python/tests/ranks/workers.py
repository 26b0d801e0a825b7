"""Two ranks as workers of `multiprocessing`, which never close: workers.py FRONT IMPORT METHOD...

For each start method and each way in which rank 1 may end, rank 0 prints what it finds afterwards.
"""

import multiprocessing
import os
import sys
import tempfile
import threading
import time

front, imported, *methods = sys.argv[1:]
if front == "torch":
    import torch
    import torch.distributed as dist
if imported == "early":
    import rankwise  # noqa: F401

kept = []


def join(rank, folder):
    """Gives the means to broadcast a byte from rank 1."""
    if front == "torch":
        import rankwise.torch

        store = dist.FileStore(f"{folder}/store")
        dist.init_process_group("rankwise", store=store, rank=rank, world_size=2)
        return lambda: dist.broadcast(torch.zeros(1), 1)
    import rankwise

    root = f"@rankwise-workers-{os.path.basename(folder)}"
    os.environ.update(RANKWISE_RANK=str(rank), RANKWISE_SIZE="2", RANKWISE_ROOT=root)
    comm = rankwise.Communicator()
    # Otherwise it goes with the worker's local variables.
    if imported == "early":
        kept.append(comm)
    return lambda: comm.broadcast(bytearray(1), 1)


def root(folder, ending):
    broadcast = join(1, folder)
    broadcast()
    if ending == "leaves a thread":
        threading.Timer(0.2, broadcast).start()
        return
    broadcast()
    if ending == "raises":
        raise KeyError()
    if ending == "exits with 3":
        sys.exit(3)


def leaf(folder, ending, root_has_ended):
    broadcast = join(0, folder)
    try:
        broadcast()
        root_has_ended.wait()
        # Long enough for a death to count.
        time.sleep(0.5)
        broadcast()
        if ending in ("raises", "exits with 3"):
            # The root never makes this one, so only its fault can end it.
            broadcast()
        found = "well"
    except RuntimeError as error:
        found = str(error).splitlines()[0].split(": ", 1)[1]
    os.write(1, f"{multiprocessing.get_start_method()}, {ending}: {found}\n".encode())


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as parent:
        jobs = []
        for context in map(multiprocessing.get_context, methods):
            for ending in "returns", "leaves a thread", "raises", "exits with 3":
                folder, ended = tempfile.mkdtemp(dir=parent), context.Event()
                first = context.Process(target=leaf, args=(folder, ending, ended))
                second = context.Process(target=root, args=(folder, ending))
                try:
                    raise LookupError("a forked child inherits this")
                except LookupError:
                    first.start()
                    second.start()
                jobs.append((first, second, ended))
        for _, second, ended in jobs:
            second.join()
            ended.set()
        for first, _, _ in jobs:
            first.join()
