"""Read a table's ids: the ids of given rows, and through the index the rows of given ids."""

import secrets
from collections.abc import Iterable, Iterator
from functools import cached_property
from itertools import chain, pairwise

import numpy as np

from embzarr.array.source import ArraySource, read_in_parallel
from embzarr.errors import InvalidCheckpointError
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import ceil_div, run_starts
from embzarr.format.ranges import RowRanges
from embzarr.format.row_space import BYTES, FENCES, KEY_ROWS, KEYS, PRESENT, IdsRecord, string_keys
from embzarr.format.rules import MAX_ID_BYTES, Rule
from embzarr.parallel import THREADS, map_ahead
from embzarr.rows.given_ids import encode
from embzarr.rows.id_index import IndexedIds, digest_of
from embzarr.rows.space import NO_ROW, IdSources, RowIds, RuleCheck, Span, places_of, read_span, slabs
from embzarr.storage.base import NETWORK_THREADS

_FILLER = 2**63 - 1
"""Lies under the mask of a spare row, as it does in TorchRec's empty slots. A 0 would pass for an id."""
_SLAB_BYTES = 2**22
_GAP_BYTES = 2**15
"""Strings that lie closer than this are read together."""


class StoredIds(RowIds):
    def __init__(self, record: IdsRecord, rows: int, sources: IdSources) -> None:
        self.record, self.rows, self.key, self._sources = record, rows, sources.key, sources
        self._array, self.dtype, self.has_kind = sources.array, record.dtype, record.count > 0
        self.spare_rows = rows - record.count

    def count(self) -> int:
        return self.record.count

    def empty_rows(self, start: int, stop: int) -> NDArray | None:
        if not self.spare_rows:
            return None
        spare, end = np.ones(stop - start, bool), self._end_of_ids(start, stop)
        spare[: end - start] = False
        if self.record.has_gaps and start < end:
            spare[: end - start] = ~read_span(self._array(PRESENT), start, end)
        return spare

    def read(self, start: int, stop: int) -> NDArray:
        if (spare := self.empty_rows(start, stop)) is None:
            return self._read(start, stop)
        end = self._end_of_ids(start, stop)
        if start == end:
            return self._masked((), spare)
        return self._masked(self._read(start, end)[~spare[: end - start]], spare)

    def take(self, rows: NDArray) -> NDArray:
        if not self.spare_rows:
            return self._take(rows)
        present = self._have_ids(rows)
        return self._masked(self._take(rows[present]), ~present)

    def in_memory(self) -> IndexedIds:
        threads = NETWORK_THREADS if self._sources.is_networked else THREADS
        sources = {path: self._array(path) for path in self.record.arrays}
        arrays = {path: read_in_parallel(each, each.whole, threads) for path, each in sources.items()}
        return IndexedIds(self.record, arrays)

    def _end_of_ids(self, start: int, stop: int) -> int:
        return max(start, min(stop, self.record.length))

    def _masked(self, ids: NDArray | tuple[()], spare: NDArray) -> NDArray:
        """`ids` are those of the rows that are not spare."""
        filler = None if self.are_strings else _FILLER
        by_row = np.full(len(spare), filler, self.dtype)
        by_row[~spare] = ids
        return np.ma.MaskedArray(by_row, spare, fill_value=filler)

    def _have_ids(self, rows: NDArray) -> NDArray:
        present: NDArray = rows < self.record.length
        if self.record.has_gaps:
            present[present] = self._array(PRESENT).take(rows[present])
        return present

    @property
    def _by_row(self) -> ArraySource:
        return self._array(self.record.by_row)

    def _read(self, start: int, stop: int) -> NDArray:
        if not self.are_strings:
            return read_span(self._by_row, start, stop)
        return self._decoded(chain.from_iterable(self._encoded_run(*span) for span in slabs(start, stop)))

    def _take(self, rows: NDArray) -> NDArray:
        if not self.are_strings:
            return self._by_row.take(rows)
        distinct, inverse = np.unique(rows, return_inverse=True)
        return self._decoded(self._encoded_rows(distinct))[inverse]

    def _find(self, ids: NDArray) -> NDArray:
        wanted, inverse = np.unique(self._keys(ids), return_inverse=True)
        places, which = places_of(wanted, self._array(KEYS), self._spans(wanted), self._check_ascending)
        rows = self._index_rows(self._array(KEY_ROWS).take(places))
        if not self._have_ids(rows).all():
            raise self._wrong_index()
        held = self._take(rows)
        # The index only proposes rows. Their own ids decide, so a wrong index cannot give a wrong row.
        proposal = np.full(len(wanted), NO_ROW)
        proposal[which] = np.arange(len(which))
        asked = np.flatnonzero(proposal[inverse] != NO_ROW)
        proposed = proposal[inverse[asked]]
        found, agree = np.full(len(ids), NO_ROW), held[proposed] == ids[asked]
        found[asked[agree]] = rows[proposed[agree]]
        if len(others := asked[~agree]):  # strings that share a key
            if (self._keys(held) != wanted[which]).any():
                raise self._wrong_index()
            row_of = dict(zip(held.tolist(), rows.tolist(), strict=True))
            found[others] = [row_of.get(each, NO_ROW) for each in ids[others]]
        return found

    def _keys(self, ids: NDArray) -> NDArray:
        return string_keys(encode(ids, self.key)) if self.are_strings else ids.view(np.int64)

    @cached_property
    def _fences(self) -> NDArray:
        fences = self._array(FENCES)
        return fences.read(fences.whole)

    def _spans(self, wanted: NDArray) -> Iterator[Span]:
        """The parts of the index that can hold these keys."""
        starts = (self._fences.searchsorted(wanted) - 1).clip(min=0)
        stops = self._fences.searchsorted(wanted, "right")
        cuts = [0, *(np.flatnonzero(starts[1:] > stops[:-1]) + 1).tolist(), len(wanted)]
        for first, after in pairwise(cuts):
            start, stop = (int(fence) * self.record.stride for fence in (starts[first], stops[after - 1]))
            yield start, min(stop, self.record.count)

    def _check_ascending(self, keys: NDArray, span: Span) -> None:
        if (keys[1:] < keys[:-1]).any():
            raise self._fault(
                Rule.IDS_INDEX, KEYS, f"the keys from {span[0]} to {span[1] - 1} are out of order"
            )

    def _index_rows(self, rows: NDArray) -> NDArray:
        if len(rows) and (rows.min() < 0 or rows.max() >= self.record.length):
            raise self._wrong_index()
        return rows

    def _encoded_run(self, start: int, stop: int) -> Iterator[bytes]:
        offsets = read_span(self._by_row, start, stop + 1)
        return self._encoded(offsets[:-1], offsets[1:])

    def _encoded_rows(self, rising: NDArray) -> Iterator[bytes]:
        offsets = self._by_row.take(np.stack([rising, rising + 1], axis=1).reshape(-1))
        return self._encoded(offsets[::2], offsets[1::2])

    def _encoded(self, starts: NDArray, ends: NDArray) -> Iterator[bytes]:
        if not len(starts):
            return iter(())
        gaps = starts[1:] - ends[:-1]
        are_inside = min(starts.min(), ends.min()) >= 0 and max(starts.max(), ends.max()) <= self.record.bytes
        if not are_inside or (gaps < 0).any() or ((ends < starts) | (ends - starts > MAX_ID_BYTES)).any():
            raise self._wrong_offsets()
        source = self._array(BYTES)

        def cut(run: Span) -> list[bytes]:
            first = int(starts[run[0]])
            data = read_span(source, first, int(ends[run[1] - 1])).tobytes()
            bounds = ((each[slice(*run)] - first).tolist() for each in (starts, ends))
            return list(map(data.__getitem__, map(slice, *bounds)))

        cuts = np.union1d(run_starts(starts // _SLAB_BYTES), np.flatnonzero(gaps > _GAP_BYTES) + 1)
        runs = pairwise([*cuts.tolist(), len(starts)])
        parts = map_ahead(cut, runs) if self._sources.is_networked else map(cut, runs)
        return chain.from_iterable(parts)

    def _decoded(self, encoded: Iterable[bytes]) -> NDArray:
        try:
            return np.fromiter(map(bytes.decode, encoded), object)
        except UnicodeDecodeError as error:
            raise self._fault(Rule.IDS_UTF8, BYTES, f"the id {error.object!r:.80} is not UTF-8") from None

    def rows_at(self, path: str, elements: RowRanges) -> RowRanges:
        if path == PRESENT:
            return elements
        if path == self.record.by_row:
            before = 1 if self.are_strings else 0  # an offset also ends the string of the row before
            rows = RowRanges(elements.pairs - [before, 0]).within(0, self.record.length)
            if not self.record.has_gaps:
                return rows
            spans = (span for each in rows for span in slabs(*each))
            return RowRanges.union(RowRanges.of_rows(self.with_ids(np.arange(*span))) for span in spans)
        if path != BYTES or not elements:
            return RowRanges()
        found = []
        for start, stop in slabs(0, self.record.length):
            offsets = read_span(self._by_row, start, stop + 1)
            # The empty id goes with its neighbours.
            is_inside = elements.contains(offsets[:-1]) & (offsets[:-1] == offsets[1:])
            is_hit = elements.touches(offsets[:-1], offsets[1:]) | is_inside
            found.append(RowRanges.of_rows(self.with_ids(start + np.flatnonzero(is_hit))))
        return RowRanges.union(found)

    def with_ids(self, rows: NDArray) -> NDArray:
        chosen: NDArray = rows[self._have_ids(rows)]
        return chosen

    def checks(self) -> list[RuleCheck]:
        rules = (
            Rule.IDS_OFFSETS,
            Rule.IDS_UTF8,
            Rule.IDS_UNIQUE,
            Rule.IDS_INDEX,
            Rule.IDS_DIGEST,
            Rule.IDS_SPARE,
        )
        return [(self.check, rules)]

    def check(self) -> None:
        """Check every rule of the ids in one pass over each array, with memory for a slab."""
        ends = np.array([0, self.record.length])
        if self.are_strings and self._by_row.take(ends).tolist() != [0, self.record.bytes]:
            raise self._wrong_offsets()
        # The ids and the index list the same pairs in two orders. Sums of a keyed hash of the pairs compare
        # them without sorting, and miss a difference about once in 2^64 runs.
        seed, balance, count = secrets.randbits(64), 0, 0
        for span in slabs(0, self.record.length):
            keys, rows = self._keys_of_run(*span), np.arange(*span)
            if self.record.has_gaps:
                present = self._checked_present(*span)
                keys, rows = keys[present], rows[present]
            balance += _hash_sum(keys, rows, seed)
            count += len(rows)
        if count != self.record.count:
            raise self._fault(
                Rule.IDS_SPARE, PRESENT, f"{count:,} rows have an id, not {self.record.count:,}"
            )
        for keys, rows in self._checked_index():
            balance -= _hash_sum(keys, rows, seed)
        if balance % 2**64:
            raise self._wrong_index()
        self._check_digest()

    def _checked_present(self, start: int, stop: int) -> NDArray:
        present: NDArray = read_span(self._array(PRESENT), start, stop).view(np.uint8) != 0
        if stop == self.record.length and not present[-1]:
            raise self._fault(Rule.IDS_SPARE, PRESENT, "the last row within length must have an id")
        if self.are_strings:
            held = np.diff(read_span(self._by_row, start, stop + 1))
        else:
            held = read_span(self._by_row, start, stop)
        if held[~present].any():
            raise self._fault(Rule.IDS_SPARE, self.record.by_row, "a spare row must hold 0, or no bytes")
        return present

    def _keys_of_run(self, start: int, stop: int) -> NDArray:
        if not self.are_strings:
            return self._keys(self._read(start, stop))
        offsets, parts = read_span(self._by_row, start, stop + 1), []
        for first, after in pairwise([*run_starts(offsets[:-1] // _SLAB_BYTES).tolist(), stop - start]):
            encoded = list(self._encoded(offsets[first:after], offsets[first + 1 : after + 1]))
            if not all(map(bytes.isascii, encoded)):
                self._decoded(encoded)  # raises unless they are UTF-8
            parts.append(string_keys(encoded))
        return np.concatenate(parts)

    def _checked_index(self) -> Iterator[tuple[NDArray, NDArray]]:
        stride = self.record.stride
        sharing: dict[object, int] = {}
        for start, stop in slabs(0, self.record.count):
            before = min(start, 1)  # a slab overlaps the last by one item
            keys = read_span(self._array(KEYS), start - before, stop)
            rows = self._index_rows(read_span(self._array(KEY_ROWS), start - before, stop))
            same = np.flatnonzero(keys[1:] == keys[:-1])
            self._check_ascending(keys, (start, stop))
            if (rows[same + 1] <= rows[same]).any():
                raise self._fault(Rule.IDS_INDEX, KEY_ROWS, "the rows of equal keys are out of order")
            fences = read_span(self._array(FENCES), ceil_div(start, stride), ceil_div(stop, stride))
            if (fences != keys[before + -start % stride :: stride]).any():
                raise self._fault(Rule.IDS_INDEX, FENCES, f"the fences are not every {stride}th key")
            shared = rows[np.union1d(same, same + 1)]
            if not len(same) or same[0] != 0:  # no run of equal keys goes on from the last slab
                sharing = {}
            for each, row in zip(self._take(shared).tolist(), shared.tolist(), strict=True):
                if (first := sharing.setdefault(each, row)) != row:
                    message = f"the id {each!r:.80} is repeated, in rows {first} and {row}"
                    raise self._fault(
                        Rule.IDS_UNIQUE, BYTES if self.are_strings else self.record.by_row, message
                    )
            yield keys[before:], rows[before:]

    def _check_digest(self) -> None:
        paths = self.record.digested
        if digest_of(map(self._array, paths)) != self.record.sha256:
            raise self._fault(
                Rule.IDS_DIGEST, paths[-1], "the ids do not match their SHA-256 in the manifest"
            )

    def _wrong_index(self) -> InvalidCheckpointError:
        return self._fault(Rule.IDS_INDEX, KEY_ROWS, "the index does not pair each row with its id's key")

    def _wrong_offsets(self) -> InvalidCheckpointError:
        message = (
            f"offsets must ascend from 0 to {self.record.bytes:,}, by at most {MAX_ID_BYTES:,} at a time"
        )
        return self._fault(Rule.IDS_OFFSETS, self.record.by_row, message)

    def _fault(self, rule: Rule, array: str, message: str) -> InvalidCheckpointError:
        return InvalidCheckpointError(message, rule=rule, file=self._sources.file(array), table=self.key)


def _hash_sum(keys: NDArray, rows: NDArray, seed: int) -> int:
    return int(_mixed(_mixed(keys.view(np.uint64) ^ np.uint64(seed)) + rows.view(np.uint64)).sum())


def _mixed(words: NDArray) -> NDArray:
    """SplitMix64's finalizer, in place."""
    for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
        words ^= words >> np.uint64(shift)
        words *= np.uint64(factor)
    return words
