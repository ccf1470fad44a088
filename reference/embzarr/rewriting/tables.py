"""`rewrite`: change or drop tables, and keep everything else."""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Executor
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from embzarr.array.source import ArraySource, Lineage, Rows, check_whole_rows, read_chosen
from embzarr.array.writer import BATCH_BYTES
from embzarr.checkpoint.given import UserArray
from embzarr.checkpoint.pairing import catalog_of
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES, Entry, Sharding, TableEntry
from embzarr.format.geometry import Box
from embzarr.format.state import OPTIMIZERS, REPLICAS, SHARDS
from embzarr.messages import Note
from embzarr.parallel import Progress
from embzarr.rewriting.engine import Change, Contents, Rewrite
from embzarr.rewriting.job_state import drop_members, edit_records
from embzarr.rewriting.runs import RewriteReport, Source, apply
from embzarr.storage import Location
from embzarr.workers import Workers

Function = Callable[[NDArray], Any]


def rewrite(
    source: Location,
    destination: Location,
    *,
    tables: Mapping[str, Function | None],
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> RewriteReport:
    """Copy a checkpoint or a run with some tables changed, or dropped where `tables` has None.

    A function takes a block of rows, and returns a new row for each that depends on that row alone. Several
    threads call it at once. The table takes the result's width and type, but bfloat16, which is given as
    float32, stays bfloat16. Its optimizer starts afresh if the width changes, and is kept otherwise.
    """
    if not isinstance(tables, Mapping) or not all(each is None or callable(each) for each in tables.values()):
        raise UsageError("tables= must be a dict from a table's name to a function of its rows, or to None")
    return apply(_Tables(Workers(executor, progress), tables), Source.at(source), destination)


class _Mapped(ArraySource):
    """What a user's function makes of a table's rows. The first row shows the width and the type."""

    def __init__(self, values: ArraySource, function: Function, key: str) -> None:
        check_whole_rows(values, "rewriting", key)
        self._values, self._function, self._key = values, function, key
        first = self._call(range(min(1, values.shape[0])))
        is_narrowed = values.dtype == "bfloat16" and first.dtype == "float32"
        self.dtype = "bfloat16" if is_narrowed else first.dtype
        self.shape, self._result_type = (values.shape[0], first.shape[1]), first.dtype

    def lineage(self) -> Lineage | None:
        lineage = self._values.lineage()
        return lineage._replace(whole=(lineage.whole, id(self._function))) if lineage else None

    def _call(self, rows: Rows) -> UserArray:
        given = dtypes.to_readable(read_chosen(self._values, rows), self._values.dtype)
        result = self._function(given)
        shape = tuple(np.shape(result))
        if len(shape) != 2 or shape[0] != len(rows):
            message = "its function must return a row for each that it is given"
            raise UsageError(f"{message}, but made {shape} of {given.shape}", table=self._key)
        return UserArray(result, self._key)

    def _mapped(self, rows: Rows, span: Box) -> NDArray:
        out = self.empty((len(rows), self.shape[1]))
        height = max(1, BATCH_BYTES // max(1, self._values.width * self._values.itemsize))
        for start in range(0, len(rows), height):
            result = self._call(rows[start : start + height])
            if (result.shape[1], result.dtype) != (self.shape[1], self._result_type):
                raise UsageError(
                    "its function must return the same width and type for every block", table=self._key
                )
            out[start : start + height] = dtypes.to_stored(result.read(result.whole), self.dtype)
        return out[:, *span.within(self.whole)[1:]]

    def read(self, box: Box) -> NDArray:
        return self._mapped(range(*box.rows), box)

    def take(self, rows: NDArray, span: Box | None = None) -> NDArray:
        return self._mapped(rows, span or self.whole)


class _Tables(Rewrite):
    def __init__(self, workers: Workers, given: Mapping[str, Function | None]) -> None:
        super().__init__(workers)
        self._given = given

    def prepare(self, trees: Sequence[Tree]) -> None:
        listings = {each.key: each for tree in trees for each in tree.index(TABLES)}
        keys = catalog_of("table", listings.values(), str)
        self._functions = {keys[name]: function for name, function in self._given.items()}
        if len(self._functions) < len(self._given):
            raise UsageError("tables= has two names for one table")
        done = (f"{'change' if function else 'drop'} {key!r}" for key, function in self._functions.items())
        self.operation = ", ".join(["rewrite", *done])
        self.options = tuple(map(_fingerprint, self._functions.values()))

    def contents(self, tree: Tree) -> Contents:
        contents = Contents.of(tree)
        named = [each for each in tree.index(TABLES) if each.key in self._functions]
        dropped = {each.key for each in named if not self._functions[each.key]}
        contents.listings = [each for each in contents.listings if each.key not in dropped]
        contents.change = partial(_without_leaders, dropped)
        afresh = set(dropped)
        for stored in tree.entries([each for each in named if each.key not in dropped]):
            key, change = stored.entry.key, self._changed(stored, contents.change(stored).entry)
            contents.replaced[key] = change
            if change.entry.shape != stored.entry.shape:
                afresh.add(key)
            if key in contents.state.values.get(REPLICAS, {}):
                text = "its replicas differed, and now all have what was made of the first"
                self.notes.append(Note(key, text))
        drop_members(contents, REPLICAS, [each.key for each in named])
        parts = [f"parameter:{key}" for key in afresh]
        drop_members(contents, OPTIMIZERS, parts)
        edit_records(contents, tree, OPTIMIZERS, partial(_drop, parts))
        edit_records(contents, tree, SHARDS, partial(_drop, list(dropped)))
        lost = tuple(each for each in contents.run.lost if each.key not in dropped)
        contents.run = replace(contents.run, lost=lost, not_finite=None)
        return contents

    def _changed(self, stored: StoredEntry, entry: Entry) -> Change:
        function = self._functions[entry.key]
        assert function and isinstance(entry, TableEntry)
        values = _Mapped(stored.values(), function, entry.key)
        new = replace(entry, shape=values.shape, dtype=values.dtype, bits=None)
        if new.shape != entry.shape:
            new = replace(new, sharding=Sharding.unsharded(new.shape))
            if entry.optimizer:
                new = replace(new, optimizer=replace(entry.optimizer, step=None, slots={}, values={}))
                self.notes.append(Note(entry.key, "its optimizer starts afresh, as its width has changed"))
        return Change(new, {new.value_path: values})


def _without_leaders(dropped: set[str], stored: StoredEntry) -> Change:
    return Change(replace(stored.entry, follows=None) if stored.entry.follows in dropped else stored.entry)


def _drop(members: Sequence[str], value: Any) -> bool:
    """From one rank's value. Returns whether it had any of them."""
    dropped = [value.pop(each, None) for each in members]
    return any(each is not None for each in dropped)


def _fingerprint(function: Function | None) -> object:
    """Enough to tell most functions apart.

    Each file that is kept is compared with what it makes in any case.
    """
    code = getattr(function, "__code__", None)
    if not code:
        return type(function).__name__
    plain = [each for each in code.co_consts if isinstance(each, int | float | str)]
    return code.co_code, code.co_names, repr(plain)
