"""A NumPy archive, read without `numpy.load`, which allocates whatever a header claims."""

import functools
import io
import zipfile
from collections.abc import Collection
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy

from jaxreg.data._reading import Budget, Unread, check_whole, naming, read_array

# NumPy's own limit, which it applies only after it has read the header.
_MAX_HEADER_BYTES = 10_000
# About the most that deflate can do.
_MAX_COMPRESSION = 1100


def scan(path: Path, names: Collection[str], budget: Budget) -> tuple[dict[str, Unread], list[str]]:
    """The headers of those of `names` that the archive has, in any case, and all of its keys."""
    arrays: dict[str, Unread] = {}
    with naming(path), zipfile.ZipFile(path) as archive:
        keys = [member.removesuffix(".npy") for member in archive.namelist()]
        for key, member in zip(keys, archive.infolist(), strict=True):
            name = key.lower().replace("_validation", "_val").replace("_valid", "_val")
            if name in arrays:
                raise ValueError(f"holds {name} twice. Keep one")
            if name in names:
                with naming(name):
                    shape, dtype = _scan_member(archive, member, budget)
                read = functools.partial(_read_member, path, member)
                arrays[name] = Unread(f"{path}: {name}", shape, dtype, read)
    return arrays, keys


def _scan_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo, budget: Budget) -> Any:
    # Python unpacks bzip2 and LZMA a whole block at a time, however little is asked for.
    if member.file_size > max(2**24, _MAX_COMPRESSION * member.compress_size):
        raise ValueError(
            f"unpacks from {member.compress_size} to {member.file_size} bytes, which NumPy's "
            "compression cannot do. Save it with numpy.savez_compressed"
        )
    with archive.open(member) as file:
        shape, _, dtype = _read_header(file)
        check_whole(budget.reserve(shape, dtype), member.file_size - file.tell())
    return shape, dtype


def _read_member(path: Path, member: zipfile.ZipInfo) -> np.ndarray:
    with zipfile.ZipFile(path) as archive, archive.open(member) as file:
        shape, fortran, dtype = _read_header(file)
        return read_array(file, shape[::-1], dtype).T if fortran else read_array(file, shape, dtype)


def _read_header(file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype]:
    is_old = npy.read_magic(file) == (1, 0)
    prefix = file.read(2 if is_old else 4)
    if (length := int.from_bytes(prefix, "little")) > _MAX_HEADER_BYTES:
        raise ValueError(
            f"has a header of {length} bytes, over the limit of {_MAX_HEADER_BYTES}. Save a plain "
            "array of numbers or strings"
        )
    parse = npy.read_array_header_1_0 if is_old else npy.read_array_header_2_0
    shape, fortran, dtype = parse(io.BytesIO(prefix + file.read(length)))
    if dtype.hasobject:
        raise ValueError(
            "is a pickled object array, which is never loaded. Save it with .astype(str) or "
            ".astype(float)"
        )
    return shape, fortran, dtype
