"""Ranks that are workers of `multiprocessing`, and leave it to the package to close."""

import subprocess
import sys

import pytest
from launching import PATIENCE, RANKS

ALL = ["fork", "forkserver", "spawn"]


@pytest.mark.parametrize(
    ("front", "imported", "methods"),
    [("plain", "early", ALL), ("plain", "late", ALL), ("torch", "late", ["fork"])],
)
def test_one_that_returns_has_ended_well_and_one_that_fails_is_named(front, imported, methods):
    command = [sys.executable, RANKS / "workers.py", front, imported, *methods]
    finished = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE)
    print(finished.stderr)
    found = dict(line.split(": ", 1) for line in finished.stdout.splitlines())
    exited = "ended with exit code {}"
    raised = "raised KeyError" if sys.version_info < (3, 13) else exited.format(1)
    aborted = "rank 1 aborted: its program {}; see its output"
    expected = {
        "returns": "well",
        "leaves a thread": "well",
        "raises": aborted.format(raised),
        "exits with 3": aborted.format(exited.format(3)),
    }
    assert found == {f"{it}, {ending}": what for it in methods for ending, what in expected.items()}
