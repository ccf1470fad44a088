"""Build the arrays of a table's ids and their index: for a writer in a spool, and for a model in memory."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, InMemory
from embzarr.array.spool import PairSorter, Spool, Spooled
from embzarr.errors import UsageError
from embzarr.format.dtypes import NDArray
from embzarr.format.row_space import BYTES, FENCES, KEY_ROWS, KEYS, PRESENT, UTF8, IdsRecord, string_keys
from embzarr.format.rules import MAX_ID_BYTES, Rule
from embzarr.rows.given_ids import check_count, encode, of_both_signs, of_two_kinds, without_spare_rows
from embzarr.rows.space import read_span

_BATCH_IDS = 2**18
_COMPARED_IDS = 2**8
_LEAST_STRIDE = 2048
_SLAB_BYTES = 2**22


class BuiltIds(NamedTuple):
    record: IdsRecord
    sources: Mapping[str, ArraySource]
    """By path below the table's folder."""


@dataclass(frozen=True, eq=False)
class IndexedIds:
    """A table's ids and their index, in memory. It never changes, so any number of saves may write it."""

    record: IdsRecord
    arrays: Mapping[str, NDArray]
    """By path below the table's folder."""
    given: list[Any] | NDArray | None = None
    """A copy of what they were made from, by which the next index sees what it can take from this one."""

    def __len__(self) -> int:
        """Up to the last row that has an id."""
        return self.record.length

    def take(self, rows: NDArray) -> NDArray:
        """The ids of rows that have one."""
        by_row = self.arrays[self.record.by_row]
        if not self.record.are_strings:
            return by_row.take(rows)
        data = self.arrays[BYTES].data
        bounds = zip(by_row[rows].tolist(), by_row[rows + 1].tolist(), strict=True)
        return np.fromiter((str(data[start:stop], "utf-8") for start, stop in bounds), object, len(rows))

    def present(self, rows: int) -> NDArray:
        """For each of the first `rows` rows, whether it has an id."""
        mask, length = np.zeros(rows, bool), min(rows, len(self))
        mask[:length] = self.arrays[PRESENT][:length] if self.record.has_gaps else True
        return mask

    def tolist(self) -> list[Any]:
        """With None for a spare row."""
        ids, rows = np.full(len(self), None), np.flatnonzero(self.present(len(self)))
        ids[rows] = self.take(rows)
        return list(ids.tolist())

    @property
    def sources(self) -> dict[str, ArraySource]:
        return {name: InMemory(values, values.dtype.name) for name, values in self.arrays.items()}


def build_ids(batches: Iterable[Any], key: str, spool: Spool) -> BuiltIds:
    """Check and copy the ids of a table's rows into a spool, which many tables may share."""
    builder = _Builder(key, spool.folder)
    for batch in batches:
        builder.append(batch)
    record, sources = builder.finish()
    return BuiltIds(record, {path: spool.copy(source) for path, source in sources.items()})


def index_ids(ids: Any, key: str, earlier: IndexedIds | None = None) -> IndexedIds:
    """As `build_ids`, in memory. Where rows have the ids that they had `earlier`, that work is not redone."""
    check_count(ids, None, key)
    if isinstance(ids, IndexedIds):
        return ids
    given = _copy_of(ids)
    runs = list(_same_runs(given, earlier)) if earlier and given is not None else [(0, len(ids), False)]
    if earlier and runs == [(0, len(earlier), True)]:
        return earlier
    builder = _Builder(key, None)
    for start, stop, is_same in runs:
        if earlier and is_same:
            builder.append_from(earlier, start, stop)
            continue
        for first in range(start, stop, _BATCH_IDS):
            batch = ids[first : min(stop, first + _BATCH_IDS)]
            builder.append(batch)
            if given is not None and not _cannot_change(batch):
                given = None
    record, sources = builder.finish()
    arrays = {path: source.read(source.whole) for path, source in sources.items()}
    for values in arrays.values():
        values.flags.writeable = False
    return IndexedIds(record, arrays, given)


def _copy_of(ids: Any) -> list[Any] | NDArray | None:
    """None for the kinds that `_same_runs` does not compare."""
    if isinstance(ids, list | tuple):
        return list(ids)
    return ids.copy() if type(ids) is np.ndarray else None


def _cannot_change(batch: Any) -> bool:
    """Whether a shallow copy keeps its values, as that of a list of tensors does not."""
    if isinstance(batch, np.ndarray) and batch.dtype != object:
        return True
    return all(issubclass(kind, str | int | np.generic | None) for kind in set(map(type, batch)))


def _same_runs(given: Any, earlier: IndexedIds) -> Iterator[tuple[int, int, bool]]:
    """Runs of the rows, and whether each is as it was."""
    before: Any = earlier.given
    is_alike = type(given) is type(before) and getattr(given, "ndim", 1) == 1
    shared = min(len(given), len(earlier)) if is_alike else 0

    def is_same(start: int) -> bool:
        part = slice(start, min(shared, start + _COMPARED_IDS))
        with suppress(TypeError, ValueError):  # what cannot be compared is no id, as `append` will say
            if isinstance(given, list):
                return bool(given[part] == before[part])
            return given.dtype.kind == before.dtype.kind and np.array_equal(given[part], before[part])
        return False

    for same, run in groupby(range(0, shared, _COMPARED_IDS), is_same):
        starts = list(run)
        yield starts[0], min(shared, starts[-1] + _COMPARED_IDS), same
    if shared < len(given):
        yield shared, len(given), False


class _Builder:
    def __init__(self, key: str, folder: str | None) -> None:
        self._key, self._folder, self._index = key, folder, PairSorter(folder)
        self._present, self._bytes, self._by_row = Spool(folder), Spool(folder), Spool(folder)
        self._by_row.append(np.zeros(1, np.int64))  # then each row's integer, or the end of its string
        self._rows = self._length = self._count = 0
        self._kinds: set[str] = set()
        self._lowest = self._highest = 0
        self._earlier: tuple[IndexedIds, NDArray] | None = None
        """With a mask of the rows that were taken from it."""

    def append(self, batch: Any) -> None:
        """The ids of the next rows. A null or a mask marks a spare row."""
        present, ids = without_spare_rows(batch, self._key)
        places, by_row = np.flatnonzero(present), np.zeros(len(present), np.int64)
        self._note_type(ids)
        if ids.dtype == object:
            encoded = encode(ids, self._key)
            by_row[places] = np.fromiter(map(len, encoded), np.int64, len(encoded))
            if by_row.max() > MAX_ID_BYTES:
                message = (
                    f"the id of row {self._rows + by_row.argmax()} is longer than {MAX_ID_BYTES:,} bytes"
                )
                raise UsageError(message, rule=Rule.IDS_OFFSETS, table=self._key)
            keys, by_row = string_keys(encoded), self._bytes.size + by_row.cumsum()
            self._bytes.append(np.frombuffer(b"".join(encoded), np.uint8))
        else:
            by_row += self._bytes.size  # where spare rows follow strings
            keys = by_row[places] = ids.view(np.int64).copy()
        self._index.add(keys, self._rows + places)
        self._add_rows(present, by_row)

    def append_from(self, earlier: IndexedIds, start: int, stop: int) -> None:
        """The same rows of another index."""
        record, by_row = earlier.record, earlier.arrays[earlier.record.by_row]
        present = earlier.arrays[PRESENT][start:stop] if record.has_gaps else np.ones(stop - start, bool)
        self._earlier = self._earlier or (earlier, np.zeros(len(earlier), bool))
        self._earlier[1][start:stop] = True
        if not present.any():
            self._add_rows(present, np.full(len(present), self._bytes.size))
        elif record.are_strings:
            self._note_type(np.array([""], object))
            shift = self._bytes.append(earlier.arrays[BYTES][by_row[start] : by_row[stop]]) - by_row[start]
            self._add_rows(present, by_row[start + 1 : stop + 1] + shift)
        else:
            self._note_type(by_row[start:stop])
            self._add_rows(present, by_row[start:stop])

    def _note_type(self, ids: NDArray) -> None:
        if not len(ids):
            return
        self._kinds.add(UTF8 if ids.dtype == object else "integers")
        if len(self._kinds) > 1:
            raise of_two_kinds(self._key)
        if ids.dtype != object:
            self._lowest = min(self._lowest, int(ids.min()))
            self._highest = max(self._highest, int(ids.max()))
        if self._lowest < 0 and self._highest >= 2**63:
            raise of_both_signs(self._lowest, self._highest, self._key)

    def _add_rows(self, present: NDArray, by_row: NDArray) -> None:
        self._present.append(present)
        self._by_row.append(by_row)
        self._rows += len(present)
        if present.any():
            self._length = self._rows - int(present[::-1].argmax())
            self._count += int(np.count_nonzero(present))

    def finish(self) -> BuiltIds:
        if UTF8 in self._kinds:
            kind = UTF8
        elif self._highest >= 2**63:
            kind = "uint64"
        else:
            kind = "int64"
        # A lookup reads all the fences and the keys between two of them, so make those about equal.
        stride = max(_LEAST_STRIDE, 1 << (self._count.bit_length() // 2))
        record = IdsRecord(kind, "", stride, self._length, self._count, self._bytes.size)
        spools = {record.by_row: self._by_row, BYTES: self._bytes, PRESENT: self._present}
        spools |= {path: Spool(self._folder) for path in (KEYS, KEY_ROWS, FENCES)}
        skipped = {} if record.are_strings else {record.by_row: 8}  # only offsets start with a 0
        sources: dict[str, ArraySource] = {
            path: Spooled(spools[path], (length,), dtype, skipped.get(path, 0))
            for path, (length, dtype, _) in record.arrays.items()
        }
        for keys, rows in self._checked_index(record, sources):
            spools[FENCES].append(keys[-(spools[KEYS].size // 8) % stride :: stride])
            spools[KEYS].append(keys)
            spools[KEY_ROWS].append(rows)
        sha256 = digest_of(sources[path] for path in record.digested)
        return BuiltIds(replace(record, sha256=sha256), sources)

    def _checked_index(
        self, record: IdsRecord, sources: Mapping[str, ArraySource]
    ) -> Iterator[tuple[NDArray, NDArray]]:
        if self._earlier:
            arrays, is_kept = self._earlier[0].arrays, self._earlier[1]
            kept = is_kept[arrays[KEY_ROWS]]
            self._index.add_sorted(arrays[KEYS][kept], arrays[KEY_ROWS][kept])
        first_rows: dict[int | str, int] = {}
        last: tuple[int, int] | None = None
        for keys, rows in self._index.blocks():
            sharing = [last[1], int(rows[0])] if last and last[0] == keys[0] else []
            same = np.flatnonzero(keys[1:] == keys[:-1])
            for row in sharing + rows[np.union1d(same, same + 1)].tolist():
                each = _id_of(row, record, sources)
                if (first := first_rows.setdefault(each, row)) != row:
                    message = f"the id {each!r:.80} is repeated, in rows {first} and {row}"
                    raise UsageError(message, rule=Rule.IDS_UNIQUE, table=self._key)
            last = int(keys[-1]), int(rows[-1])
            yield keys, rows


def _id_of(row: int, record: IdsRecord, sources: Mapping[str, ArraySource]) -> int | str:
    if not record.are_strings:
        return int(read_span(sources[record.by_row], row, row + 1)[0])
    start, stop = read_span(sources[record.by_row], row, row + 2).tolist()
    return read_span(sources[BYTES], start, stop).tobytes().decode()


def digest_of(sources: Iterable[ArraySource]) -> str:
    """The SHA-256 of some arrays, laid end to end."""
    digest = hashlib.sha256()
    for source in sources:
        for slab in source.slabs(source.whole, _SLAB_BYTES):
            digest.update(source.read(slab).data)
    return digest.hexdigest()


def in_batches(ids: Any) -> Iterator[Any]:
    return (ids[start : start + _BATCH_IDS] for start in range(0, len(ids), _BATCH_IDS))
