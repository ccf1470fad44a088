"""What the dumps of hash tables share: bare files of keys and of values, a pair for each rank."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import accumulate, islice

import numpy as np

from embzarr.array.codecs import byte_view, split
from embzarr.array.source import ArraySource
from embzarr.foreign.files import Files, damaged
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.messages import listed

KEY_TYPE, VALUE_TYPE = "int64", "float32"


def check_all_there(expected: Iterable[str], found: Iterable[str], why: str) -> list[str]:
    """`expected` may be as long as a file's name claims, so no more of it is made than could be there."""
    there = set(found)
    names = list(islice(expected, len(there) + 1))
    if missing := next((name for name in names if name not in there), None):
        raise damaged(missing, f"the file is missing, and {why}")
    if others := sorted(there.difference(names)):
        raise damaged(
            others[0], f"it does not belong with {listed(names, 2)}; keep each dump in its own folder"
        )
    return names


class RankFiles(ArraySource):
    """The rows in several files, one file after another."""

    def __init__(
        self, files: Files, heights: Mapping[str, int], dtype: str, row: int, columns: slice | int
    ) -> None:
        """A stored row has `row` values, and `columns` picks from them as an index does."""
        self.heights, self._names = list(heights.values()), list(heights)
        self._files, self._row, self._columns = files, row, columns
        self._bounds = np.array([*accumulate(self.heights, initial=0)])
        widths = (len(range(row)[columns]),) if isinstance(columns, slice) else ()
        self.shape, self.dtype = (sum(self.heights), *widths), dtype

    @classmethod
    def of_keys(cls, files: Files, names: Sequence[str]) -> "RankFiles":
        for name in names:
            if files.size(name) % 8:
                raise damaged(
                    name, f"the file is cut off: {files.size(name):,} bytes are no whole number of keys"
                )
        return cls(files, {name: files.size(name) // 8 for name in names}, KEY_TYPE, 1, 0)

    def beside(self, names: Sequence[str], dtype: str, row: int | None = None) -> "RankFiles":
        """Files that have a row for each of these keys. No dump records the width, so all must agree."""
        itemsize, files = dtypes.stored(dtype).itemsize, self._files
        if row is None:
            sizes = zip(map(files.size, names), self.heights, strict=True)
            widths = Counter(size / (itemsize * height) for size, height in sizes if height)
            likeliest = max(widths, key=lambda width: (width.is_integer(), widths[width], width), default=0)
            row = max(1, int(likeliest)) if widths else 0
        for name, keys, height in zip(names, self._names, self.heights, strict=True):
            if (size := files.size(name)) != height * row * itemsize:
                fit = f"the {height:,} keys of {keys} with {row} {dtype} values each"
                raise damaged(
                    name, f"it has {size:,} bytes, which do not fit {fit}; one of the two is cut off"
                )
        return RankFiles(files, dict(zip(names, self.heights, strict=True)), dtype, row, slice(None))

    def part(self, columns: slice | int) -> "RankFiles":
        heights = dict(zip(self._names, self.heights, strict=True))
        return RankFiles(self._files, heights, self.dtype, self._row, columns)

    def read(self, box: Box) -> NDArray:
        (start, stop), rows = box.rows, self.empty((box.sizes[0], self._row))
        for name, top, end in self._files_within(start, stop):
            first, after = max(start, top), min(stop, end)
            with self._files.open(name) as file:
                file.read_into((first - top) * rows[0].nbytes, byte_view(rows[first - start : after - start]))
        return self._picked(rows, box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        order = np.argsort(rows)
        rising, values = rows[order], self.empty((len(rows), self._row))
        if values.size:
            size = values[0].nbytes
            for name, top, end in self._files_within(int(rising[0]), int(rising[-1]) + 1):
                part = slice(*rising.searchsorted([top, end]))
                offsets = ((rising[part] - top) * size).tolist()
                with self._files.open(name) as file:
                    file.read_each(offsets, split(byte_view(values[part]), size))
        values[order] = values.copy()  # back into the order that was asked for
        return self._picked(values, span or self.whole)

    def _files_within(self, start: int, stop: int) -> Iterator[tuple[str, int, int]]:
        for number in range(self._bounds.searchsorted(start, "right") - 1, self._bounds.searchsorted(stop)):
            if self.heights[number] and self._row and start < stop:
                yield self._names[number], int(self._bounds[number]), int(self._bounds[number + 1])

    def _picked(self, rows: NDArray, box: Box) -> NDArray:
        return rows[:, self._columns][:, *box.within(self.whole)[1:]]
