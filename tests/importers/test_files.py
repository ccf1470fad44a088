"""Checked ranges of a source's bytes."""

import random
import zlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

import embzarr
from embzarr.foreign.files import ByteRange, Files
from embzarr.storage import open_store


@given(st.lists(st.tuples(st.integers(0, 300), st.integers(0, 300)), max_size=8), st.booleans())
def test_the_crc_is_checked_whatever_was_read(tmp_path_factory, reads, intact):
    folder, data = tmp_path_factory.getbasetemp(), random.Random(2).randbytes(300)
    if not (folder / "payload").exists():
        (folder / "payload").write_bytes(b"head" + data)
    files = Files(open_store(folder))
    payload = ByteRange(files, "payload", 4, 300, zlib.crc32(data) ^ (not intact))
    with files.open("payload") as file:
        for start, stop in map(sorted, reads):
            assert payload.read(file, start, stop - start) == data[start:stop]
    if intact:
        payload.check()
    else:
        with pytest.raises(embzarr.InvalidCheckpointError):
            payload.check()
