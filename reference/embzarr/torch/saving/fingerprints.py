"""Eight bytes for each row, by which a delta finds the rows whose bits have changed.

A fingerprint is the sum, modulo 2^64, of a row's 32-bit words times random odd keys. A change to one word
always changes it, and any other change does but for a chance of at most 2^-32. Wider words would not do: with
64 bits, two flipped signs cancel.
"""

import hashlib
import math
import secrets
import zlib
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np
import torch

from embzarr.array.source import ArraySource
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, Entry, TableEntry
from embzarr.format.geometry import Box
from embzarr.parallel import Task
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.shards import LocalShard, torch_dtype
from embzarr.torch.live.staging import SLAB_BYTES, Staging

_SEED = secrets.randbits(128)
"""Fingerprints never leave the process."""
_KEY_BLOCK = 2**16
_DIGEST_ROW = 1024
_READ_BYTES = 2**20
"""A base is read into buffers of this size, while live rows need none."""
_LEAST_DENSE_ROW, _LEAST_DENSE_BYTES = 64, 2**16
"""In bytes. A smaller dense entry is not worth the files of a patch."""

Block = NDArray | torch.Tensor
Span = tuple[int, int]


def patchable(entry: Entry) -> list[str]:
    """The arrays that have a row for each of the entry's, and are patched together."""
    size = math.prod(entry.shape) * dtypes.stored(entry.dtype).itemsize
    is_small = size < max(_LEAST_DENSE_BYTES, _LEAST_DENSE_ROW * entry.height)
    if not size or (is_small and entry.section != TABLES):
        return []
    return entry.row_arrays


class Part(NamedTuple):
    """A rank's shard of one array."""

    path: str
    dtype: str
    shard: LocalShard


class Unit(NamedTuple):
    """What is fingerprinted as one: all shards of a run of rows, row by row, or another shard whole."""

    key: str
    parts: Sequence[Part]
    by_row: bool

    @property
    def rows(self) -> Span:
        return self.parts[0].shard.box.rows

    @property
    def name(self) -> tuple[Any, ...]:
        return self.key, self.by_row, *((part.path, part.shard.box) for part in self.parts)

    def slabs(self, max_bytes: int = SLAB_BYTES) -> Iterator[Span]:
        row_bytes = sum(
            math.prod(p.shard.box.sizes[1:]) * dtypes.stored(p.dtype).itemsize for p in self.parts
        )
        return (slab.rows for slab in self.parts[0].shard.box.slabs(max(1, max_bytes // max(row_bytes, 32))))


def units_of(live: LiveEntry) -> list[Unit]:
    """Ids are left out, as they have a digest already."""
    entry, per_row = live.entry, patchable(live.entry)
    runs: dict[Span, list[Part]] = {}
    wholes = []
    for path, spec in entry.arrays.items():
        if path.startswith("ids/"):
            continue
        for shard in live.arrays.get(path, ()):
            if shard.box.volume and path in per_row:
                runs.setdefault(shard.box.rows, []).append(Part(path, spec.dtype, shard))
            elif shard.box.volume:
                wholes.append(Unit(entry.key, [Part(path, spec.dtype, shard)], by_row=False))
    return [Unit(entry.key, parts, by_row=True) for parts in runs.values()] + wholes


Fingerprinter = Callable[[Part, Box, Callable[[Block], NDArray]], NDArray]
"""Applies a function to a box of a part's values, wherever those are."""


def of_live(staging: Staging) -> Fingerprinter:
    def apply(part: Part, box: Box, function: Callable[[Block], NDArray]) -> NDArray:
        shard = part.shard
        if shard.device.type == "cpu":
            return function(staging.read(shard, part.dtype, box))
        with staging.on_side_stream(shard.device):
            return function(shard.tensor[box.within(shard.box)].to(torch_dtype(part.dtype)))

    return apply


def of_stored(arrays: Callable[[str], ArraySource]) -> Fingerprinter:
    return lambda part, box, function: function(arrays(part.path).read(box))


def fingerprints(unit: Unit, span: Span, source: Fingerprinter) -> tuple[NDArray, NDArray]:
    """Those of a slab of a unit: one for each row, or one in all.

    The second array has the upper halves of the fingerprints of a table's weights, without their state.
    """
    total, of_weights = np.zeros((2, span[1] - span[0] if unit.by_row else 1), np.int64)
    of_block = _by_row if unit.by_row else _in_all
    for part in unit.parts:
        salt = (zlib.crc32(part.path.encode()), *part.shard.box.offsets[1:])
        found = source(part, part.shard.box.with_rows(*span), partial(of_block, salt))
        total += found
        if part.path == TableEntry.value_path:
            of_weights += found
    return total, (of_weights >> 32).astype(np.int32)


class Fingerprints:
    """Those of one unit, filled or compared a slab at a time by tasks."""

    def __init__(self, unit: Unit, base_rows: int) -> None:
        """The rows from `base_rows` on are new, and have none."""
        start, stop = unit.rows
        self._base_rows = base_rows if unit.by_row else stop
        self._values = np.empty(stop - start if unit.by_row else len(list(unit.slabs())), np.int64)
        has_state = unit.by_row and any(part.path != TableEntry.value_path for part in unit.parts)
        self._of_weights = np.empty(stop - start, np.int32) if has_state else None
        self.weights_differed = True
        """False if the last comparison found a row in which only the optimizer state may have changed."""

    def __len__(self) -> int:
        return len(self._values)

    def filling(self, unit: Unit, source: Fingerprinter) -> Iterator[Task]:
        def fill(span: Span, place: slice) -> None:
            self._values[place], of_weights = fingerprints(unit, span, source)
            if self._of_weights is not None:
                self._of_weights[place] = of_weights

        places = _places(unit, _READ_BYTES if unit.by_row else SLAB_BYTES, self._base_rows)
        return (partial(fill, *each) for each in places)

    def comparing(self, unit: Unit, source: Fingerprinter, differs: NDArray) -> Iterator[Task]:
        def compare(span: Span, place: slice) -> None:
            total, of_weights = fingerprints(unit, span, source)
            differs[place] = self._values[place] != total
            if self._of_weights is not None:
                has_same_weights = self._of_weights[place] == of_weights
                if (differs[place] & has_same_weights).any():
                    self.weights_differed = False

        self.weights_differed = True
        return (partial(compare, *each) for each in _places(unit, SLAB_BYTES, self._base_rows))


def _places(unit: Unit, max_bytes: int, end: int) -> Iterator[tuple[Span, slice]]:
    """Each slab up to the row `end`, and where its fingerprints go."""
    top = unit.rows[0]
    for number, (start, stop) in enumerate(unit.slabs(max_bytes)):
        stop = min(stop, end)
        if start < stop:
            yield (start, stop), slice(start - top, stop - top) if unit.by_row else slice(number, number + 1)


def _by_row(salt: tuple[int, ...], block: Block) -> NDArray:
    words = _words(block.reshape(len(block), -1))
    total = np.zeros(len(words), np.int64)
    for start in range(0, words.shape[1], _KEY_BLOCK):
        columns = words[:, start : start + _KEY_BLOCK]
        keys = _keys(salt, start, columns.shape[1])
        if isinstance(columns, torch.Tensor):
            total += (columns * torch.from_numpy(keys).to(columns.device)).sum(1).cpu().numpy()
        else:
            total += np.einsum("ij,j->i", columns, keys)
    return total


def _in_all(salt: tuple[int, ...], block: Block) -> NDArray:
    """Recut into long rows, so that little has to leave a device however narrow the array is."""
    flat = block.reshape(-1)
    cut = len(flat) // _DIGEST_ROW * _DIGEST_ROW
    pieces = [
        piece for piece in (flat[:cut].reshape(-1, _DIGEST_ROW), flat[cut:][None]) if math.prod(piece.shape)
    ]
    digest = hashlib.sha256(b"".join(_by_row(salt, piece).tobytes() for piece in pieces)).digest()
    return np.frombuffer(digest, np.int64, 1)


def _words(rows: Block) -> Any:
    """A matrix as signed integers of up to 32 bits."""
    bits = 8 * math.gcd(4, rows.shape[1] * rows.itemsize)
    if isinstance(rows, torch.Tensor):
        flat = rows.reshape(-1)
        is_plain = flat.stride(0) == 1 and flat.storage_offset() * flat.itemsize % 4 == 0
        aligned = (flat if is_plain else flat.clone(memory_format=torch.contiguous_format)).view(torch.uint8)
        return aligned.view(torch_dtype(f"int{bits}")).view(len(rows), -1)
    return np.ascontiguousarray(rows).view(f"<i{bits // 8}")


@lru_cache(maxsize=64)
def _keys(salt: tuple[int, ...], start: int, count: int) -> NDArray:
    keys: NDArray = np.random.default_rng([_SEED, start, *salt]).integers(-(2**63), 2**63, count) | 1
    return keys
