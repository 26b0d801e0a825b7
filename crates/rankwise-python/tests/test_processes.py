"""Signals, forks and the end of the program, under the `rankwise` command that the wheel brings."""

import os
import signal
import subprocess
import sys
import time
from importlib import metadata, resources

import pytest
from launching import PATIENCE, run_ranks

# A line takes one write, so that those of ranks don't mix.
PREAMBLE = """
import os, signal, sys, threading, time, rankwise
def print(*words): os.write(1, " ".join(map(str, words)).encode() + b"\\n")
comm = rankwise.Communicator()
"""


def run(program, size=2):
    """The lines that the ranks print, sorted."""
    return sorted(run_ranks(PREAMBLE + program, size).stdout.splitlines())


def test_the_wheel_is_abi3_and_has_its_types():
    assert "-abi3-" in metadata.distribution("rankwise").read_text("WHEEL")
    assert all((resources.files("rankwise") / it).is_file() for it in ["py.typed", "_native.pyi"])
    assert "site-packages" in str(resources.files("rankwise"))


WAITS = [
    "comm.barrier()",
    "comm.start.barrier(); comm.barrier()",
    "comm.receive(bytearray(1), 1)",
    "comm.split(0)",
    "comm.subgroup([0, 1])",
    "comm.start.barrier(); comm.close()",
    "comm.start.send(bytes(1 << 26), 1); comm.close()",
]


@pytest.mark.parametrize("wait", WAITS)
def test_ctrl_c_ends_a_call_and_the_peer_hears_why(wait):
    lines = run(f"""
if comm.rank == 0:
    # An earlier fault could end the peer's start-up.
    comm.receive(bytearray(), 1)
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        {wait}
    except KeyboardInterrupt:
        print("interrupted")
else:
    try:
        comm.send(b"", 0)
        comm.receive(bytearray(1), 1)
    except rankwise.AbortedError as error:
        print(error.ranks, "a signal interrupted" in str(error))
""")
    assert lines == ["(0,) True", "interrupted"]


def test_ctrl_c_ends_shrink():
    lines = run("""
pids = memoryview(bytearray(8)).cast("i")
pids[comm.rank] = os.getpid()
comm.all_reduce(pids)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
comm.send(b"", 0) if comm.rank == 1 else comm.receive(bytearray(), 1)
if comm.rank == 0:
    threading.Timer(0.3, os.kill, [os.getpid(), signal.SIGINT]).start()
    try:
        comm.shrink()
    except KeyboardInterrupt:
        print("interrupted")
    os.kill(pids[1], signal.SIGUSR1)
else:
    print(signal.sigtimedwait([signal.SIGUSR1], 60) is not None)
""")
    assert lines == ["True", "interrupted"]


@pytest.mark.parametrize("ranks", ["0", "1", "10"])
def test_ctrl_c_ends_start_up(ranks):
    """The first of `ranks` is interrupted, while rank 2 never comes."""
    settings = {"SIZE": "3", "ROOT": f"@rankwise-python-{os.getpid()}"}
    environment = os.environ | {f"RANKWISE_{name}": value for name, value in settings.items()}
    command = [sys.executable, "-uc", "import rankwise; print(); rankwise.Communicator()"]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    started = [
        subprocess.Popen(command, env=environment | {"RANKWISE_RANK": it}, **pipes) for it in ranks
    ]
    try:
        for rank in started:
            rank.stdout.readline()
        time.sleep(0.5)
        started[0].send_signal(signal.SIGINT)
        assert "KeyboardInterrupt" in started[0].communicate(timeout=PATIENCE)[1]
    finally:
        for rank in started:
            rank.kill()
            rank.communicate()


def test_what_was_sent_arrives_though_the_sender_never_closes():
    lines = run("""
if comm.rank == 0:
    for _ in range(200):
        comm.send(bytes(4000), 1)
else:
    time.sleep(0.5)
    print(sum(comm.receive(bytearray(4000), 0).nbytes for _ in range(200)))
""")
    assert lines == ["800000"]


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


@pytest.mark.parametrize("closed", [[0], [1], [2], [0, 1, 2]])
def test_closed_standard_streams_stay_closed(closed):
    finished = run_ranks(f"""
import array, contextlib, os
report = os.dup(1)
for stream in {closed}:
    os.close(stream)
import rankwise
with rankwise.Communicator() as comm:
    data = comm.alloc(1 << 16).cast("i")
    data[:] = array.array("i", [1] * len(data))
    comm.start.barrier().wait()
    for stream in {closed}:
        with contextlib.suppress(OSError):
            os.write(stream, b"a line of progress")
    comm.all_reduce(data)
    taken = [it for it in {closed} if os.path.lexists(f"/proc/self/fd/{{it}}")]
    os.write(report, f"{{set(data)}} {{taken}}\\n".encode())
""")
    assert finished.stdout.splitlines() == ["{2} []"] * 2


def test_a_suspension_does_not_count_against_a_wait():
    lines = run("""
pids = memoryview(bytearray(8)).cast("i")
pids[comm.rank] = os.getpid()
comm.all_reduce(pids)
if comm.rank == 0:
    request = comm.start.receive(bytearray(1), 1)
    comm.send(b"", 1)
    print(request.wait(5).nbytes)
else:
    comm.receive(bytearray(), 0)
    time.sleep(0.1)
    os.kill(pids[0], signal.SIGSTOP)
    time.sleep(5.2)
    os.kill(pids[0], signal.SIGCONT)
    time.sleep(0.2)
    comm.send(b"x", 0)
""")
    assert lines == ["1"]
