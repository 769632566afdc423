#!/usr/bin/env python3
"""Read a lexfs global file with numpy alone, and verify its checksum.

Usage: read.py FILE DTYPE [INDEX...]    for example: read.py ramp.25.dat '<f8' 3 4
"""
import json
import sys
import zlib

import numpy as np


def describe(path):
    with open(path + ".json", encoding="utf-8") as f:
        d = json.load(f)
    if (d.get("format"), d.get("version")) != ("lexfs-array", 1):
        raise ValueError(f"{path}.json is not a lexfs description of version 1")
    return d


def load(path, dtype):
    """Map the array, indexed as in the rule. A site of several numbers adds a last axis."""
    d = describe(path)
    words, rest = divmod(d["element"], np.dtype(dtype).itemsize)
    if rest:
        raise ValueError(f"a site of {d['element']} bytes does not hold whole numbers of type {dtype}")
    shape = d["global"] if d["order"] == "c" else d["global"][::-1]
    array = np.memmap(path, dtype, "r", d["offset"], (*shape, words))
    if d["order"] == "fortran":
        array = array.transpose(*reversed(range(len(shape))), len(shape))
    return array[..., 0] if words == 1 else array


def verify(path):
    """Compare the SciDAC checksum with the description's. `lexfs check` does this much faster."""
    d = describe(path)
    a = b = 0
    for g, site in enumerate(np.memmap(path, np.uint8, "r", d["offset"]).reshape(-1, d["element"])):
        twice = zlib.crc32(site) * 0x100000001
        a ^= twice >> (32 - g % 29) & 0xFFFFFFFF
        b ^= twice >> (32 - g % 31) & 0xFFFFFFFF
    return (a, b) == (int(d["scidac"]["suma"], 16), int(d["scidac"]["sumb"], 16))


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    path, dtype, *index = sys.argv[1:]
    if not verify(path):
        sys.exit(f"{path}: the checksum differs")
    array = load(path, dtype)
    print("shape", array.shape)
    print(array[tuple(map(int, index))])
