"""Write a checkpoint from one process."""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any, Self

from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.describe import OptimizerState, check_optimizer, table_entry, with_optimizer
from embzarr.checkpoint.sources import ArraySource
from embzarr.checkpoint.table_stream import TableStream
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.entries import TABLES, Entry
from embzarr.format.names import short_name
from embzarr.format.root import Run, check_step
from embzarr.format.tagged import check_text
from embzarr.storage import Location


def write(
    path: Location,
    tables: Mapping[str, Any],
    *,
    step: int | None = None,
    metadata: Mapping[Any, Any] | None = None,
    compression: str | None = None,
    discard_incomplete: bool = False,
) -> None:
    """Write 2-D sliceable arrays as the tables of a new checkpoint.

    `compression` is None, "zstd" or "blosc". On an object store, `discard_incomplete` asserts that whoever
    left an unfinished save at `path` is dead.
    """
    if not isinstance(tables, Mapping):
        raise UsageError(f"tables must be a dict from key to array, not {type(tables).__name__}")
    names = [(TABLES, short_name(check_text(key, "a table's key"))) for key in tables]
    with Builder(path, Run.checked(step, metadata), compression, names, None, discard_incomplete) as builder:
        for key, weight in tables.items():
            source = ArraySource(weight, key)
            builder.write(table_entry(key, source.shape, source.dtype, ()), {"weight": source.lend})


class Writer:
    """Writes a checkpoint piece by piece. Leaving the `with` block commits it; an exception discards it."""

    def __init__(
        self,
        path: Location,
        *,
        step: int | None = None,
        metadata: Mapping[Any, Any] | None = None,
        compression: str | None = None,
        discard_incomplete: bool = False,
    ) -> None:
        self._builder = Builder(path, Run.checked(step, metadata), compression, (), None, discard_incomplete)
        self._open = ExitStack()

    def __enter__(self) -> Self:
        self._open.enter_context(self._builder)
        return self

    def __exit__(self, *failure: Any) -> None:
        self._open.__exit__(*failure)

    def add_table(
        self, key: str, weight: Any, *, optimizer: OptimizerState | None = None, features: Sequence[str] = ()
    ) -> None:
        """Write a whole table. `weight` and the optimizer's state are read a slice at a time."""
        source = ArraySource(weight, key)
        self._add(table_entry(key, source.shape, source.dtype, features), source, optimizer)

    def add_dense(self, key: str, value: Any, *, optimizer: OptimizerState | None = None) -> None:
        """Write a parameter or buffer of any rank."""
        source = ArraySource(value, check_text(key, "a key"))
        self._add(Entry(key=key, shape=source.shape, dtype=source.dtype), source, optimizer)

    def stream_table(
        self,
        key: str,
        shape: Sequence[int],
        dtype: Any = "float32",
        *,
        optimizer: OptimizerState | None = None,
        features: Sequence[str] = (),
    ) -> TableStream:
        """Begin a table whose rows, and their optimizer state, will be appended in order."""
        check_optimizer(optimizer, key)
        if optimizer and optimizer.state:
            raise UsageError("give a streamed table's optimizer state to append(), with its rows", table=key)
        lengths = tuple(check_step(length, "a length") or 0 for length in shape)
        entry = table_entry(key, lengths, dtypes.logical_name(dtype, key), features)
        stream = TableStream(self._builder, entry, optimizer)
        self._open.push(stream._close)
        return stream

    def _add(self, entry: Entry, value: ArraySource, optimizer: OptimizerState | None) -> None:
        check_optimizer(optimizer, entry.key)
        entry, sources = with_optimizer(entry, value, optimizer)
        self._builder.write(entry, {name: source.lend for name, source in sources.items()})
