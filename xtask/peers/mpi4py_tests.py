"""Runs mpi4py's own tests as one rank, less those of what rankwise doesn't offer.

Usage: mpi4py_tests.py TEST_FOLDER
"""

import importlib
import itertools
import sys
import unittest
from collections import Counter
from collections.abc import Iterator
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any, NoReturn
from unittest import mock

from mpi4py import MPI

# docs/mpi.md has the reasons. These modules aren't imported, since some make calls as they load.
MODULES_LEFT_OUT = {
    *("file", "io"),
    *("rma", "rma_nb", "win", "util_sync"),
    *("spawn", "dynproc", "util_pool"),
    "session",
    "p2p_buf_part",
    "ulfm",
}
TESTS_LEFT_OUT = [
    "test_errhandler.TestErrhandlerFile.*",
    "test_objmodel.*.testSafeFreeCreated",
    "test_errhandler.TestErrhandlerWin.*",
    "test_msgspec.TestMessageRMA.*",
    "test_errhandler.TestErrhandlerSession.*",
    "test_comm_topo.*Graph*",
    "test_comm_topo.*Distgraph*",
    "test_subclass.TestMyGraphcomm*",
]
# These skip their tests of files and sessions if a first call raises `NotImplementedError`.
MODULES_THAT_PROBE = {"exceptions", "subclass"}


def refuse(*_arguments: object) -> NoReturn:
    raise NotImplementedError


def load(name: str) -> Any:
    if name in MODULES_THAT_PROBE:
        file = type("File", (MPI.File,), {"Open": refuse})
        session = type("Session", (MPI.Session,), {"Init": refuse})
        with mock.patch.multiple(MPI, File=file, Session=session):
            return importlib.import_module(f"test_{name}")
    module: Any = importlib.import_module(f"test_{name}")
    if topologies := getattr(module, "create_topo_comms", None):
        # The first is Cartesian, and the others are graphs.
        module.create_topo_comms = lambda comm: itertools.islice(topologies(comm), 1)
    return module


def flatten(suite: unittest.TestSuite) -> Iterator[unittest.TestCase]:
    for item in suite:
        yield from flatten(item) if isinstance(item, unittest.TestSuite) else [item]


def main(folder: Path) -> int:
    sys.path.insert(0, str(folder))
    names = {path.stem.removeprefix("test_") for path in folder.glob("test_*.py")}
    modules = [load(name) for name in sorted(names - MODULES_LEFT_OUT)]
    found = list(
        flatten(unittest.TestSuite(map(unittest.TestLoader().loadTestsFromModule, modules)))
    )
    stale = [it for it in TESTS_LEFT_OUT if not any(fnmatchcase(test.id(), it) for test in found)]
    if stale := stale + sorted(MODULES_LEFT_OUT - names):
        sys.exit(f"mpi4py has no such tests to leave out: {stale}")

    tests = [test for test in found if not any(fnmatchcase(test.id(), it) for it in TESTS_LEFT_OUT)]
    # After a failure the ranks would make different calls.
    result = unittest.TextTestRunner(verbosity=0, failfast=True).run(unittest.TestSuite(tests))
    if not result.wasSuccessful():
        MPI.COMM_WORLD.Abort(1)
    if MPI.COMM_WORLD.rank == 0:
        skipped = {test.id() for test, _ in result.skipped}
        reasons = Counter(reason for _, reason in result.skipped)
        print(f"{sum(test.id() not in skipped for test in tests)} passed")
        print(f"{len(found) - len(tests)} left out of the modules that ran")
        print(f"{len(result.skipped)} skipped by mpi4py: {dict(reasons)}")
    return 0


if __name__ == "__main__":
    sys.exit(main(Path(sys.argv[1])))
