"""Signals, forks and the end of the program, under the `rankwise` command that the wheel brings."""

import os
import signal
import subprocess
import sys
import time
from importlib import metadata, resources

import pytest
from launching import COMMAND, PATIENCE

# A line takes one write, so that those of ranks don't mix.
PREAMBLE = """
import os, signal, sys, threading, time, rankwise
def print(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
comm = rankwise.Communicator()
"""


def run(program, size=2):
    """The lines that the ranks print, sorted."""
    launcher = [COMMAND, "run", "-n", str(size), "--keep-going", "--"]
    command = [*launcher, sys.executable, "-c", PREAMBLE + program]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    print(finished.stderr)
    return sorted(finished.stdout.splitlines())


def test_the_wheel_is_abi3_and_has_its_types():
    assert "-abi3-" in metadata.distribution("rankwise").read_text("WHEEL")
    assert all((resources.files("rankwise") / it).is_file() for it in ["py.typed", "_native.pyi"])
    assert "site-packages" in str(resources.files("rankwise"))


WAITS = [
    "comm.barrier()",
    "comm.start.barrier(); comm.barrier()",
    "comm.receive(bytearray(1), 1)",
    "comm.split(0)",
]


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_call_and_the_peer_hears_why(wait):
    lines = run(f"""
if comm.rank == 0:
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        {wait}
    except KeyboardInterrupt:
        print("interrupted")
else:
    try:
        comm.receive(bytearray(1), 1)
    except rankwise.AbortedError as error:
        print(error.ranks, "a signal interrupted" in str(error))
""")
    assert lines == ["(0,) True", "interrupted"]


def test_ctrl_c_ends_start_up():
    settings = {"RANK": "0", "SIZE": "2", "ROOT": f"@rankwise-python-{os.getpid()}"}
    environment = os.environ | {f"RANKWISE_{name}": value for name, value in settings.items()}
    command = [sys.executable, "-uc", "import rankwise; print(); rankwise.Communicator()"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=environment, **pipes) as rank:
        rank.stdout.readline()
        time.sleep(0.5)
        rank.send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in rank.communicate(timeout=PATIENCE)[1]


def test_a_handler_that_raises_nothing_lets_the_call_go_on():
    lines = run("""
def handle(*_):
    try:
        comm.barrier()
    except rankwise.Error as error:
        print(error)
signal.signal(signal.SIGALRM, handle)
comm.barrier()
signal.setitimer(signal.ITIMER_REAL, 0.5) if comm.rank == 0 else time.sleep(3)
comm.barrier()
print("done")
""")
    assert lines == ["a signal handler used a communicator while a call was waiting", *["done"] * 2]


def test_a_rank_that_ends_well_harms_no_one_and_one_that_raises_is_named():
    lines = run(
        """
comm.barrier()
if comm.rank == 1:
    time.sleep(1)
    comm.send(b"late", 2)
    comm.receive(bytearray(), 2)
    raise KeyError()
if comm.rank == 2:
    print(comm.receive(bytearray(4), 1).nbytes)
    comm.send(b"", 1)
    try:
        comm.receive(bytearray(), 2)
    except rankwise.AbortedError as error:
        print(str(error).splitlines()[0])
""",
        size=3,
    )
    reason = "rank 1 aborted: its program raised KeyError; see its output"
    assert lines == ["4", f"a transfer failed on rank 2: {reason}"]


def test_an_exception_ends_a_rank_whose_future_is_still_open(tmp_path):
    lines = run(f"""
import rankwise.torch, torch, torch.distributed as dist
store = dist.FileStore({str(tmp_path / "store")!r})
dist.init_process_group("rankwise", store=store, rank=comm.rank, world_size=2)
if comm.rank == 0:
    future = dist.barrier(async_op=True).get_future()
    raise KeyError()
try:
    dist.recv(torch.zeros(1), 0)
except rankwise.AbortedError as error:
    print(error.ranks)
""")
    assert lines == ["(0,)"]


def test_a_forked_child_gets_an_error_and_may_end_as_usual():
    lines = run("""
if os.fork() == 0:
    try:
        comm.barrier()
    except rankwise.Error as error:
        print("a forked child" in str(error))
    sys.exit()
print(os.wait()[1], comm.barrier())
""")
    assert lines == ["0 None", "0 None", "True", "True"]
