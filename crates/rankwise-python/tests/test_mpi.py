"""The MPI library that the wheel has for `rankwise run --mpi`."""

import subprocess
import sys
from pathlib import Path

PREFIX = Path(sys.prefix)
# As mpi4py finds it. MPICH's `MPI_COMM_WORLD` is that number.
PROGRAM = """
import ctypes, os
mpi, size = ctypes.CDLL("libmpi.so.12"), ctypes.c_int()
mpi.MPI_Init(None, None)
mpi.MPI_Comm_size(0x44000000, ctypes.byref(size))
os.write(1, b"%d " % size.value)
mpi.MPI_Finalize()
"""


def test_a_program_for_mpich_is_one_job():
    command = [PREFIX / "bin/rankwise", "run", "--mpi", "-n", "3", sys.executable, "-c", PROGRAM]
    assert subprocess.check_output(command, text=True, timeout=120) == "3 3 3 "


def test_it_shadows_no_other_mpi():
    assert (PREFIX / "lib/rankwise/libmpi_abi.so.1").is_file()
    assert [*PREFIX.glob("bin/mpi*"), *PREFIX.glob("lib/libmpi*")] == []
