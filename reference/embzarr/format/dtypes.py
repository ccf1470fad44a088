"""Logical data types and the little-endian NumPy types that store them."""

import contextlib
from typing import Any

import numpy as np
import numpy.typing as npt

from embzarr.errors import UnsupportedError

NDArray = npt.NDArray[Any]

FLOATS = ("float16", "bfloat16", "float32", "float64")
_INTEGERS = ("int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64")
_STORED = {
    name: np.dtype("uint16" if name == "bfloat16" else name).newbyteorder("<")
    for name in ("bool", *_INTEGERS, *FLOATS)
}
_EXPONENT_GAP = np.float32(2.0 ** (127 - 15))
_SUBNORMAL = np.uint32(1).view(np.float32)


def logical_name(dtype: Any, owner: str) -> str:
    """The format's name for a NumPy, ml_dtypes or torch type."""
    name = str(dtype).removeprefix("torch.")
    if name not in _STORED:
        with contextlib.suppress(TypeError, ValueError):
            name = np.dtype(getattr(dtype, "numpy_dtype", dtype)).name
    if name not in _STORED:
        raise UnsupportedError(f"the format has no {name} type; it has {', '.join(_STORED)}", table=owner)
    return name


def is_known(dtype: Any) -> bool:
    """For one of torch's types."""
    return str(dtype).removeprefix("torch.") in _STORED


def stored(dtype: str) -> np.dtype[Any]:
    return _STORED[dtype]


def state_dtype(dtype: str) -> str:
    """A table's optimizer state is saved as fused kernels keep it, in at least float32."""
    return "float32" if dtype in ("float16", "bfloat16") else dtype


def zarr_name(dtype: str) -> str:
    return "uint16" if dtype == "bfloat16" else dtype


def readable(dtype: str) -> np.dtype[Any]:
    """The type that NumPy reads return."""
    return np.dtype("float32" if dtype == "bfloat16" else dtype)


def to_readable(values: NDArray, dtype: str) -> NDArray:
    if dtype == "bfloat16":
        wide = values.astype(np.uint32)
        wide <<= 16
        return wide.view(np.float32)
    return values.astype(readable(dtype), copy=False)


def to_stored(values: NDArray, dtype: str) -> NDArray:
    """The reverse of `to_readable`.

    A float32 is rounded to the nearest bfloat16, and at a tie to the even one.
    """
    if dtype != "bfloat16":
        return values.astype(stored(dtype), copy=False)
    if values.dtype != np.float32:
        return values.view(np.uint16)
    words = values.view(np.uint32)
    rounded = (words + np.uint32(0x7FFF) + (words >> 16 & 1)) >> 16
    kept_nan = words >> 16 | np.where(words & 0x7F0000, 0, 0x40).astype(np.uint32)
    return np.where(np.isnan(values), kept_nan, rounded).astype(np.uint16)


def to_float32(values: NDArray, dtype: str, out: NDArray) -> NDArray:
    """Stored values as float32: themselves if they are that already, and else converted into `out`."""
    if values.dtype == np.float32:
        return values
    if dtype == "bfloat16":
        words = out.view(np.uint32)
        words[...] = values
        words <<= 16
    elif dtype == "float16" and _can_shift(values):
        # Several times as fast as NumPy's own conversion, which takes one value at a time.
        words = out.view(np.int32)
        words[...] = values.view("<i2")
        words <<= 13
        words &= ~0x70000000  # the copies of the sign
        out *= _EXPONENT_GAP
    else:
        out[...] = values
    return out


def _can_shift(halves: NDArray) -> bool:
    """Not with an infinity or a NaN, nor where this thread is set to take subnormal numbers for zero."""
    return bool(
        _SUBNORMAL * _EXPONENT_GAP
        and halves.view("<i2").max(initial=0) < 0x7C00
        and halves.view("<u2").max(initial=0) < 0xFC00
    )


def holds(wide: str, narrow: str) -> bool:
    """Whether every value of one type is a value of the other."""
    if "bfloat16" in (wide, narrow):
        return wide == narrow or (narrow == "bfloat16" and wide in ("float32", "float64"))
    return bool(np.can_cast(narrow, wide)) and (wide in FLOATS) == (narrow in FLOATS)
