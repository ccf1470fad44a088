"""The fast conversions give the very bits that plain arithmetic does."""

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embzarr.format import dtypes, quantized

EVERY_WORD = np.arange(2**16, dtype=np.uint16)


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
@pytest.mark.parametrize("part", [slice(None), slice(0x7C01), slice(0x8000, 0xFC01), "finite"])
def test_every_16_bit_float_is_widened_exactly(dtype, part):
    words = EVERY_WORD[np.isfinite(EVERY_WORD.view(np.float16)) if part == "finite" else part]
    expected = words.view(np.float16 if dtype == "float16" else ml_dtypes.bfloat16).astype(np.float32)
    found = dtypes.to_float32(words.view(dtypes.stored(dtype)), dtype, np.empty(len(words), np.float32))
    assert found.tobytes() == expected.tobytes()


def plain_codes(values, bits):
    top = 2**bits - 1
    with np.errstate(all="ignore"):
        bias = values.min(axis=1).astype(np.float16)
        scale = ((values.max(axis=1) - bias) / np.float32(top)).astype(np.float16)
        scale[scale == 0] = 1
        levels = np.rint((values - bias[:, None]) * (1 / scale[:, None].astype(np.float32)))
    return np.fmin(np.fmax(levels, 0), top).astype(np.uint8), scale, bias


@given(
    st.integers(0, 2**32),
    st.sampled_from([8, 4, 2]),
    st.integers(1, 70),
    st.booleans(),
    st.sampled_from("CF"),
)
def test_codes_agree_with_plain_arithmetic(seed, bits, width, finite, order):
    random = np.random.default_rng(seed)
    values = np.float32(random.normal(size=(9, width)) * 10.0 ** random.integers(-9, 4, (9, 1)))
    if not finite:
        values[[1, 2, 3, 4], random.integers(width, size=4)] = np.nan, np.inf, -np.inf, 1e30
    levels, *expected = plain_codes(values, bits)
    codes, scale, bias = quantized.quantize(np.asarray(values, order=order), bits)
    stream = np.unpackbits(levels[:, :, None], axis=2, count=bits, bitorder="little").reshape(9, -1)
    np.testing.assert_array_equal(codes, np.packbits(stream, axis=1, bitorder="little"))
    np.testing.assert_array_equal([scale, bias], expected)
    with np.errstate(invalid="ignore"):
        decoded = levels.astype(np.float32) * scale[:, None] + bias[:, None]
    np.testing.assert_array_equal(quantized.dequantize(codes, scale, bias, bits, width), decoded)
