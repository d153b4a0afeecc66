"""Array types, seeded generators, and the pickle-free encoding of what is sent and journalled."""

import hashlib
import math
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

import msgpack
import numpy as np
from pydantic import BaseModel

Array = np.ndarray[Any, Any]
Arrays = dict[str, Array]
Rng = np.random.Generator


def plain(value: Any) -> Any:
    """Reduce a value to dictionaries, lists, Python scalars, bytes and arrays: all that travels intact."""
    if isinstance(value, BaseModel):
        return value.model_dump()
    if is_dataclass(value):
        return {field.name: plain(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [plain(item) for item in value]
    if isinstance(value, np.generic):
        return value.item()
    if value is None or isinstance(value, str | int | float | bytes | np.ndarray):
        return value
    raise TypeError(f"A {type(value).__name__} cannot be sent or stored.")


def _pack_array(array: Array) -> Any:
    if array.dtype.hasobject:
        raise TypeError("An array of objects cannot be sent or stored.")
    return msgpack.ExtType(1, msgpack.packb([array.dtype.str, array.shape, array.tobytes()]))


def _unpack_array(_code: int, data: bytes) -> Array:
    dtype, shape, content = msgpack.unpackb(data)
    return np.frombuffer(content, dtype).reshape(shape).copy()


def pack(value: Any) -> bytes:
    return bytes(msgpack.packb(plain(value), default=_pack_array))


def size_of(value: Any) -> int:
    """Return the bytes in the arrays and byte strings of a plain value."""
    if isinstance(value, dict | list):
        return sum(map(size_of, value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, bytes) else getattr(value, "nbytes", 0)


def unpack(data: bytes) -> Any:
    return msgpack.unpackb(data, ext_hook=_unpack_array)


def fingerprint(*values: Any) -> str:
    return hashlib.sha256(pack(values)).hexdigest()[:32]


def seeded(*keys: str | int) -> np.random.Generator:
    """Return a generator that depends on `keys` alone, so that no stage's draws move another's."""
    return np.random.default_rng(int(fingerprint(*keys), 16))


def symmetric(upper: Array) -> Array:
    """Return the matrix with this upper triangle, in the order of `np.triu_indices`."""
    matrix = np.zeros((math.isqrt(2 * len(upper)),) * 2, upper.dtype)
    matrix[np.triu_indices(len(matrix))] = upper
    return matrix + np.triu(matrix, 1).T


def slices(length: int, size: int) -> Iterator[slice]:
    return (slice(start, start + size) for start in range(0, length, size))
