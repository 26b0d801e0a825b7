"""Runs PyTorch's own `distributed_test` with rankwise in Gloo's place: torch_tests.py RANKS FILTER.

A test that doesn't pass then runs on Gloo itself. It counts against rankwise if it passes there,
unless it passes here too once Gloo's name and words aren't asked for.
"""

import importlib
import io
import multiprocessing
import os
import re
import subprocess
import sys
import tempfile
import unittest
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# Most of a test's time is spent asleep.
SHARDS = 3
# Has a test take any text of the exception that it expects, and any name of the backend.
LENIENT = "RANKWISE_XTASK_LENIENT"


def run_here(shard: int, patterns: list[str]) -> None:
    """Prints how each of a share of the tests ends. Ranks are forks, to spare the imports."""
    theirs: Any = importlib.import_module("torch.testing._internal.distributed.distributed_test")

    class Suite(theirs.TestDistBackend, theirs.DistributedTest._DistTestBase):  # type: ignore[misc]
        def setUp(self) -> None:
            super().setUp()
            self._start_processes(multiprocessing.get_context("fork").Process)

        if LENIENT in os.environ:

            def assertRaisesRegex(self, kind: type[Exception], _words: str) -> Any:
                return self.assertRaises(kind)

            def assertEqual(self, found: Any, expected: Any, *rest: Any, **keywords: Any) -> None:
                if not isinstance(found, str) or (found, expected) != ("custom", "gloo"):
                    super().assertEqual(found, expected, *rest, **keywords)

    names = unittest.TestLoader().getTestCaseNames(Suite)
    wanted = [name for name in names if any(re.search(it, name) for it in patterns)]
    for name in wanted[shard::SHARDS]:
        result = unittest.TextTestRunner(io.StringIO()).run(Suite(name))
        problems = "".join(text for _, text in result.errors + result.failures)
        outcome = "failed" if problems else "skipped" if result.skipped else "passed"
        print(f"\noutcome {name} {outcome} {problems[-1500:]!r}", flush=True)


def run_all(ranks: str, patterns: list[str], **chosen: str) -> dict[str, tuple[str, str]]:
    def run_shard(shard: int) -> list[tuple[str, str, str]]:
        with tempfile.TemporaryDirectory() as folder:
            settings = {"BACKEND": "gloo", "WORLD_SIZE": ranks, "RANKWISE_REPLACE": "gloo"} | chosen
            local = {"GLOO_SOCKET_IFNAME": "lo", "RANKWISE_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
            environment = os.environ | settings | local | {"TMPDIR": folder}
            command = [sys.executable, os.path.abspath(__file__), "--shard", str(shard), *patterns]
            finished = subprocess.run(
                command, env=environment, cwd=folder, capture_output=True, text=True
            )
        if finished.returncode != 0:
            sys.exit(finished.stderr[-5000:])
        return re.findall(r"^outcome (\w+) (\w+) (.*)$", finished.stdout, re.MULTILINE)

    with ThreadPoolExecutor(SHARDS) as pool:
        shards = list(pool.map(run_shard, range(SHARDS)))
    return {name: (outcome, text) for shard in shards for name, outcome, text in shard}


def compare(ranks: str, pattern: str) -> bool:
    ours = run_all(ranks, [pattern])
    passed = [name for name in ours if ours[name][0] == "passed"]
    skipped = [name for name in ours if ours[name][0] == "skipped"]
    others = sorted(set(ours) - set(passed) - set(skipped))
    again = [f"^{name}$" for name in others]
    gloos = run_all(ranks, again, RANKWISE_REPLACE="")
    lenient = run_all(ranks, again, **{LENIENT: "1"})
    print(f"{ranks} ranks: {len(passed)} passed, and {len(skipped)} skip under Gloo's name")
    failures = 0
    for name in others:
        outcome, text = lenient[name]
        if gloos[name][0] != "passed":
            print(f"  {name} doesn't pass under Gloo either")
        elif outcome == "passed":
            print(f"  {name} looks for Gloo's name or words")
        else:
            failures += 1
            print(f"  {name} FAILED:", text.replace("\\n", "\n"))
    return bool(passed) and not failures


if sys.argv[1] == "--shard":
    run_here(int(sys.argv[2]), sys.argv[3:])
else:
    sys.exit(not compare(*sys.argv[1:]))
