"""The rowwise_quantized encoding: value = code * scale + bias, with the low bits of each byte first."""

import numpy as np

from embzarr.format.dtypes import NDArray

PARTS = ("codes", "scale", "bias")
_SHORT_ROW = 48
"""NumPy reduces rows shorter than this faster once they are columns."""


def dequantize(
    codes: NDArray, scale: NDArray, bias: NDArray, bits: int, columns: int, out: NDArray | None = None
) -> NDArray:
    """The last axis of `codes` is the row. `out` is float32."""
    values = np.empty((*codes.shape[:-1], columns), np.float32) if out is None else out
    values[...] = _unpack(codes, bits)[..., :columns]
    with np.errstate(invalid="ignore"):
        # Widened first, or NumPy would widen them again for every value.
        values *= scale.astype(np.float32, copy=False)[..., None]
        values += bias.astype(np.float32, copy=False)[..., None]
    return values


def _unpack(codes: NDArray, bits: int) -> NDArray:
    """Widen each byte to a word, and spread its codes over the word's bytes."""
    if bits == 8:
        return codes
    words = codes.astype(f"<u{8 // bits}", order="C")
    steps = [(4, 0x0F0F)] if bits == 4 else [(12, 0x000F000F), (6, 0x03030303)]
    for shift, mask in steps:
        words |= words << shift
        words &= mask
    return words.view(np.uint8)


def quantize(values: NDArray, bits: int, work: NDArray | None = None) -> tuple[NDArray, NDArray, NDArray]:
    """Codes, scale and bias of whole rows: the same bytes that FBGEMM makes, overflow included.

    `work` is float32 memory of the same shape, which may be overwritten.
    """
    values = values.astype(np.float32, copy=False)
    top = 2**bits - 1
    with np.errstate(all="ignore"):
        least, most = _ends(values)
        bias = least.astype(np.float16)
        scale = ((most - bias) / np.float32(top)).astype(np.float16)
        scale[scale == 0] = 1
        levels = np.subtract(values, bias[:, None].astype(np.float32), out=work)
        levels *= 1 / scale[:, None].astype(np.float32)
        np.rint(levels, out=levels)
        if lost_rows(scale, bias).any():
            np.fmax(levels, 0, out=levels)  # NaN becomes 0
        codes = levels.clip(0, top, out=levels).astype(np.uint8, order="C")
    return _pack(codes, bits), scale, bias


def _ends(values: NDArray) -> tuple[NDArray, NDArray]:
    """The least and the greatest of each row, or NaN if it holds one."""
    if values.shape[1] < _SHORT_ROW:
        columns = np.ascontiguousarray(values.T)
        return columns.min(axis=0), columns.max(axis=0)
    rows = np.arange(len(values))  # along rows, argmin is about three times as fast as min
    return values[rows, values.argmin(axis=1)], values[rows, values.argmax(axis=1)]


def _pack(codes: NDArray, bits: int) -> NDArray:
    """Take the codes of each byte as one word, and gather them in its lowest byte."""
    if bits == 8:
        return codes
    if missing := -codes.shape[1] % (8 // bits):
        codes = np.pad(codes, [(0, 0), (0, missing)])
    words = codes.view(f"<u{8 // bits}")
    shifts = [4] if bits == 4 else [6, 12]
    for shift in shifts:
        words |= words >> shift
    return words.astype(np.uint8)


def lost_rows(scale: NDArray, bias: NDArray) -> NDArray:
    """A mask of the rows that were not finite, or were too large for a float16 scale and bias."""
    lost: NDArray = ~(np.isfinite(scale) & np.isfinite(bias))
    return lost
