#!/usr/bin/env python3
"""Heat on a periodic plate. Each rank saves its block, ghost cells included, as heat.STEP.RANK.npy.

Usage: heat.py DIR PXxPY FIRST LAST    goes from step FIRST, which it reads unless it is 0, to step LAST
"""
import sys

import numpy as np
from mpi4py import MPI

SHAPE = (50, 38)


def exchange(cart: MPI.Cartcomm, u: np.ndarray) -> None:
    for axis, rows in enumerate((u, u.T)):
        below, above = cart.Shift(axis, 1)
        rows[0] = cart.sendrecv(rows[-2], above, source=below)
        rows[-1] = cart.sendrecv(rows[1], below, source=above)


def main(directory: str, grid: list[int], first: int, last: int) -> None:
    cart = MPI.COMM_WORLD.Create_cart(grid, periods=[True, True])
    if first > 0:
        u = np.load(f"{directory}/heat.{first}.{cart.rank}.npy")
    else:
        x, y = np.ix_(*(np.array_split(np.arange(n), blocks)[at] for n, blocks, at in zip(SHAPE, grid, cart.coords)))
        u = np.pad((7 * x * x + 13 * x * y + y) % 101 / 7, 1)
        exchange(cart, u)
    for _ in range(first, last):
        u[1:-1, 1:-1] = (u[:-2, 1:-1] + u[2:, 1:-1] + u[1:-1, :-2] + u[1:-1, 2:]) / 8 + u[1:-1, 1:-1] / 2
        exchange(cart, u)
    np.save(f"{directory}/heat.{last}.{cart.rank}.npy", u)


if __name__ == "__main__":
    main(sys.argv[1], [int(n) for n in sys.argv[2].split("x")], int(sys.argv[3]), int(sys.argv[4]))
