import numcodecs
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from embzarr.array import codecs
from embzarr.array.chunk_file import ChunkBuffer
from embzarr.array.codecs import MOST_CHUNKS, joined_crcs
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.entries import ArraySpec
from embzarr.format.grid import Grid


def test_the_crc_is_rfc_3720s():
    assert codecs.crc32c(bytes(32)) == 0x8A9136AA
    assert codecs.crc32c(bytes(range(32))) == 0x46DD794E


def zstd_without_a_content_size(data):
    return b"\x28\xb5\x2f\xfd\x00\x58" + (len(data) << 3 | 1).to_bytes(3, "little") + data


def zstd_with_a_window_of_1_gib(data):
    return zstd_without_a_content_size(data).replace(b"\x58", b"\xa0", 1)


@pytest.mark.parametrize("size", [100, 300, 70_000])
@pytest.mark.parametrize(
    ("name", "encode"),
    [
        ("zstd", numcodecs.Zstd().encode),
        ("zstd", zstd_without_a_content_size),
        ("zstd", zstd_with_a_window_of_1_gib),
        ("blosc", numcodecs.Blosc().encode),
    ],
)
def test_a_chunk_must_decompress_to_exactly_its_size(name, encode, size):
    data = memoryview(encode(b"x" * size))
    codecs.decompress_into({"name": name}, data, out := memoryview(bytearray(size)))
    assert out == b"x" * size
    wrong = [(data, size - 1), (data, size + 1), (data[:-1], size), (data[:3], size)]
    for payload, length in [*wrong, (memoryview(bytes(data) + encode(b"x")), size)]:
        with pytest.raises(ValueError):
            codecs.decompress_into({"name": name}, payload, memoryview(bytearray(length)))


@given(st.integers(1, 200), st.integers(1, 300), st.randoms(use_true_random=True))
def test_one_crc_tells_whether_every_frame_is_intact(count, size, random):
    grid = Grid((size,), (size,), (size,))
    frames = ChunkBuffer(ArrayManifest(ArraySpec((size,), "uint8"), grid, []), 200)
    for frame in frames.each(count):
        frame[:-4] = random.randbytes(size)
        frame[-4:] = codecs.crc32c(frame[:-4]).to_bytes(4, "little")
    assert frames.are_intact(count)
    frames.data[random.randrange(count * (size + 4))] ^= random.randrange(1, 256)
    assert not frames.are_intact(count)


@given(st.integers(1, MOST_CHUNKS), st.integers(1, 300), st.randoms(use_true_random=True))
def test_the_joined_crc_is_that_of_the_joined_bytes(count, size, random):
    data = memoryview(random.randbytes(2 * count * size))
    crcs = codecs.crcs_of(codecs.split(data, size)).reshape(2, count)
    assert joined_crcs(crcs, size) == list(map(codecs.crc32c, codecs.split(data, count * size)))


def test_a_large_chunk_always_compresses_to_the_same_bytes():
    chunk = codecs.byte_view(np.random.default_rng(0).standard_normal(2**18, np.float32))
    assert len({codecs.compress(codecs.compressor_for("blosc", 4), chunk) for _ in range(10)}) == 1
