#!/usr/bin/env python3
"""Read a lexfs global file with numpy alone, and verify its checksum.

Usage: read.py FILE                   lists the parts
       read.py FILE PART [INDEX...]   for example: read.py var.all f 3 4 5
       read.py FILE DTYPE [INDEX...]  for a rule without dtype: read.py ramp.25.dat '<f8' 3 4
"""
import json
import math
import sys
import zlib
from typing import Any

import numpy as np

Part = dict[str, Any]


def describe(path: str) -> dict[str, Part]:
    """Return the file's parts by name. The one array of version 1 is called "data", and has no type."""
    with open(path + ".json", encoding="utf-8") as f:
        d = json.load(f)
    if d.get("format") != "lexfs-array" or d.get("version") not in (1, 2):
        raise ValueError(f"{path}.json is not a lexfs description of version 1 or 2")
    parts = d["parts"] if d["version"] == 2 else [d | {"name": "data", "dtype": f"|V{d['element']}"}]
    return {part["name"]: part | {"order": d["order"]} for part in parts}


def load(path: str, part: Part) -> np.ndarray:
    """Map a part, indexed as in the rule. A site of several numbers adds a last axis."""
    words, rest = divmod(part["element"], np.dtype(part["dtype"]).itemsize)
    if rest:
        raise ValueError(f"a site of {part['element']} bytes does not hold whole numbers of type {part['dtype']}")
    shape = part["global"] if part["order"] == "c" else part["global"][::-1]
    array = np.memmap(path, part["dtype"], "r", part["offset"], (*shape, words))
    if part["order"] == "fortran":
        array = array.transpose(*reversed(range(len(shape))), len(shape))
    return array[..., 0] if words == 1 else array


def verify(path: str, part: Part) -> bool:
    """Compare a part's SciDAC checksum with the description's. `lexfs check` does this much faster."""
    a = b = 0
    for g, site in enumerate(np.memmap(path, np.uint8, "r", part["offset"], (math.prod(part["global"]), part["element"]))):
        twice = zlib.crc32(site) * 0x100000001
        a ^= twice >> (32 - g % 29) & 0xFFFFFFFF
        b ^= twice >> (32 - g % 31) & 0xFFFFFFFF
    return (a, b) == (int(part["scidac"]["suma"], 16), int(part["scidac"]["sumb"], 16))


def main(path: str, which: str = "", *index: str) -> None:
    parts = describe(path)
    if not which:
        for name, part in parts.items():
            print(name, part["dtype"], tuple(part["global"]))
        return
    if which in parts:
        part = parts[which]
    elif len(parts) == 1:
        part = next(iter(parts.values())) | {"dtype": which}
    else:
        sys.exit(f"{path} has no part {which!r}; its parts are {', '.join(parts)}")
    if not verify(path, part):
        sys.exit(f"{path}: the checksum differs")
    array = load(path, part)
    print("shape", array.shape)
    print(array[tuple(map(int, index))])


if __name__ == "__main__":
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    main(*sys.argv[1:])
