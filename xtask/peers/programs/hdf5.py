"""Writes a square of doubles to one HDF5 file from all ranks, in three layouts, and reads it back.

Usage: hdf5.py [SIDE]
"""

import sys
from pathlib import Path

import h5py
import numpy as np
from mpi4py import MPI

WORLD = MPI.COMM_WORLD
PATH = Path("square.h5")


def write_and_check(name: str, side: int, own: tuple[slice, slice]) -> None:
    whole = np.arange(side * side, dtype=np.float64).reshape(side, side)
    part = np.ascontiguousarray(whole[own])
    with h5py.File(PATH, "w", driver="mpio", comm=WORLD) as file:
        square = file.create_dataset("square", whole.shape, whole.dtype)
        WORLD.Barrier()
        start = MPI.Wtime()
        with square.collective:
            square[own] = part
        WORLD.Barrier()
        seconds = MPI.Wtime() - start
    with h5py.File(PATH, "r", driver="mpio", comm=WORLD) as file, file["square"].collective:
        is_right = np.array_equal(file["square"][own], part)
    if WORLD.rank == 0:
        # Without MPI, so that the same mistake in both directions would show.
        with h5py.File(PATH, "r") as file:
            is_right &= np.array_equal(file["square"][...], whole)
        PATH.unlink()
        print(f"HDF5 by {name},{seconds * 1e3}")
    if not is_right:
        WORLD.Abort(1)
    WORLD.Barrier()


def main(side: int) -> None:
    band = slice(WORLD.rank * side // WORLD.size, (WORLD.rank + 1) * side // WORLD.size)
    write_and_check("bands of rows", side, (band, slice(None)))
    write_and_check("bands of columns", side, (slice(None), band))
    write_and_check("single columns", side // 4, (slice(None), slice(WORLD.rank, None, WORLD.size)))


if __name__ == "__main__":
    main(int(sys.argv[1]) if len(sys.argv) > 1 else 300)
