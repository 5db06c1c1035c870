"""The IDX format, in which MNIST and its relatives are published."""

import gzip
import math
import re
import zlib
from pathlib import Path

import numpy as np

_DTYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_NAME = re.compile(r"(train|t10k|test)-(images|labels)[-.]idx\d-ubyte(\.gz)?$")


def read(path: Path) -> np.ndarray:
    """The array in an IDX file, which is compressed if its name ends in `.gz`."""
    content = path.read_bytes()
    try:
        content = gzip.decompress(content) if path.suffix == ".gz" else content
    except (OSError, EOFError, zlib.error) as error:
        raise ValueError(f"{path} is not a whole gzip file: {error}") from None
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in _DTYPES:
        raise ValueError(f"{path} is not an IDX file")
    dtype, start = np.dtype(_DTYPES[content[2]]), 4 + 4 * content[3]
    shape = [int.from_bytes(content[at : at + 4]) for at in range(4, start, 4)]
    if len(content) != (size := start + math.prod(shape) * dtype.itemsize):
        raise ValueError(f"{path} holds {len(content):,} bytes, but its header says {size:,}")
    return np.frombuffer(content, dtype, offset=start).reshape(shape)


def read_folder(folder: Path) -> dict[str, np.ndarray]:
    """A folder's files, as `x_train`, `y_train`, `x_test` and `y_test`."""
    paths: dict[str, Path] = {}
    for path in sorted(folder.iterdir()):
        if (match := _NAME.search(path.name)) and path.is_file() and path.name[0] != ".":
            name = {"images": "x_", "labels": "y_"}[match[2]] + match[1].replace("t10k", "test")
            first = paths.setdefault(name, path)
            if path.name not in (first.name, f"{first.name}.gz"):
                raise ValueError(f"{folder} holds two data sets: {first.name} and {path.name}")
    if not paths:
        raise ValueError(f"{folder} has no IDX files with names like train-images-idx3-ubyte.gz")
    return {name: read(path) for name, path in paths.items()}
