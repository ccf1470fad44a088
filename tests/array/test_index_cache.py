"""A table of many files keeps their checked indexes between reads, in bounded memory."""

from unittest import mock

import numpy as np
import pytest

import embzarr
from embzarr.array import chunk_file, reader

FILES = 160
VALUES = np.arange(FILES * 16, dtype=np.float32).reshape(-1, 4)


@pytest.mark.parametrize(("room", "fewest", "most"), [(2 * FILES, 0, 0), (100, 59, 70), (0, 159, 160)])
def test_only_the_indexes_that_do_not_fit_are_read_again(path, monkeypatch, room, fewest, most):
    monkeypatch.setattr("embzarr.format.grid.CHUNK_BYTES", 64)
    monkeypatch.setattr("embzarr.format.grid.FILE_BYTES", 64)
    monkeypatch.setattr(chunk_file, "CACHED_MAP_BYTES", room * 1028)
    embzarr.write(path, {"t": VALUES})
    weight, rows = embzarr.open(path).tables["t"].weight, np.arange(0, len(VALUES), 4)
    weight[rows]
    for _ in range(3):
        with mock.patch.object(reader, "read_map", wraps=reader.read_map) as read_map:
            np.testing.assert_array_equal(weight[rows], VALUES[rows])
        assert fewest <= read_map.call_count <= most
