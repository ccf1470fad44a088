"""Write tables as a dump that DynamicEmb loads on a given number of ranks."""

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from embzarr.array.source import ArraySource, Regrouped, check_whole_rows, read_chosen
from embzarr.checkpoint.tree import StoredEntry, Tree
from embzarr.errors import UnsupportedError, UsageError
from embzarr.foreign.contents import Notes
from embzarr.foreign.dumps import VALUE_TYPE
from embzarr.foreign.files import inner_path
from embzarr.foreign.formats import dynamicemb
from embzarr.foreign.formats.dynamicemb import ARGUMENTS, COUNTER, OPTIMIZERS, SCORE
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import TABLES
from embzarr.format.optimizer import KINDS
from embzarr.format.row_space import RAW_IDS, ROWS, IdMap
from embzarr.parallel import Meter, Progress

_BATCH_BYTES = 2**24
_COLLECTION = re.compile(
    r"(.*?)\.?(?:_embedding_module\.)?(?:embedding_bags|embeddings)\.[^.]+\.weight", re.DOTALL
)
_HASHED = "hash_roundrobin"
_NEEDED = {
    "sgd": ("lr",),
    "adam": ("lr", "iters", "beta1", "beta2", "eps", "weight_decay"),
    "adagrad": ("lr", "eps", "initial_accumulator_value"),
    "rowwise_adagrad": ("lr", "eps", "initial_accumulator_value"),
}
"""The arguments that DynamicEmb reads for each kind of optimizer."""
_OTHER_UPDATES = ("momentum", "amsgrad", "maximize", "lr_decay")
"""Settings that change the update, and that DynamicEmb lacks."""


class _TableFiles(NamedTuple):
    table: StoredEntry
    path: str
    """What the path of each file starts with."""
    keys_item: str
    items: Mapping[str, tuple[str, Sequence[ArraySource | None]]]
    """The type of each, and what a row of it is joined from. None gives a zero."""
    arguments: Mapping[str, Any]

    @property
    def row_bytes(self) -> int:
        return 8 + sum(
            dtypes.stored(dtype).itemsize * (source.width if source else 1)
            for dtype, sources in self.items.values()
            for source in sources
        )


class DumpWriter:
    """It notes all that a dump has no place for."""

    def __init__(self, tree: Tree, ranks: int, notes: Notes, warnings: Notes) -> None:
        self._ranks, self._notes, self._warnings = ranks, notes, warnings
        recorded = tree.run().metadata.get(dynamicemb.METADATA)
        self._recorded = recorded if isinstance(recorded, dict) else {}
        """By key, what an import has kept of a dump."""
        tables = {}
        for table in tree.entries(tree.index(TABLES)):
            ids = table.row_ids()
            if ids and not ids.are_strings:
                tables[table.entry.key] = table
            else:
                notes.add(table.entry.key, "left out, as it has neither integer ids nor an id map")
        if not tables:
            raise UsageError(f"{tree.store.location} has no table with integer ids or an id map")
        counters = {key + COUNTER: key for key in self._recorded if {key, key + COUNTER} <= tables.keys()}
        self._dumps = {key: self._of_table(each) for key, each in tables.items() if key not in counters}
        if len({dump.path.lower() for dump in self._dumps.values()}) < len(self._dumps):
            raise UnsupportedError(
                "two tables of one module have the same name, which a dump cannot tell apart"
            )
        for key, owner in counters.items():
            items = {"counter_frequencies": ("int64", [tables[key].values()])}
            self._dumps[key] = self._dumps[owner]._replace(
                table=tables[key], keys_item="counter_keys", items=items
            )
        self.keys = list(self._dumps)
        self.bytes = sum(_count(dump.table) * dump.row_bytes for dump in self._dumps.values())

    def _of_table(self, table: StoredEntry) -> _TableFiles:
        entry, values, recorded = table.entry, table.values(), self._recorded.get(table.entry.key, {})
        check_whole_rows(values, "a dump", entry.key)
        if not dtypes.holds(VALUE_TYPE, entry.dtype):
            raise UnsupportedError(f"a dump holds {VALUE_TYPE}, and not {entry.dtype}", table=entry.key)
        if entry.row_space.hashes_input:
            self._warnings.add(entry.key, "its keys are ids after the model's own hash function")
        if entry.row_space.id_type == "uint64":
            self._notes.add(entry.key, "its keys are the int64s that have the same bits as its ids")
        state, arguments = self._optimizer(table)
        kept = recorded.get("opt_args", {})
        arguments |= {name: kept[name] for name in ("evict_strategy", "step_score") if name in kept}
        routing = kept.get("dist_type", "roundrobin")
        arguments["dist_type"] = routing if routing == _HASHED or self._ranks == 1 else "roundrobin"
        items = {"emb_values": (VALUE_TYPE, [values]), "emb_scores": ("int64", self._scores(table))}
        if state:
            items["emb_opt_values"] = VALUE_TYPE, state
        module = _COLLECTION.fullmatch(entry.key)
        folder = recorded.get("folder", ".".join(filter(None, ["model", module[1]])) if module else "")
        name = entry.short_name.replace("/", "_")
        return _TableFiles(table, inner_path(f"{folder}/{name}".lstrip("/")), "emb_keys", items, arguments)

    def _scores(self, table: StoredEntry) -> Sequence[ArraySource | None]:
        entry, columns = table.entry, table.columns()
        names = [SCORE] if SCORE in columns else [f"{SCORE}_0", f"{SCORE}_1"]
        if not all(name in columns and entry.columns[name] not in dtypes.FLOATS for name in names):
            names = []
            self._notes.add(entry.key, f"it has no column {SCORE!r} of integers, so every score is 0")
        of_map = entry.row_space.arrays if isinstance(entry.row_space, IdMap) else {}
        for name in (*columns, *of_map):
            if name not in (*names, RAW_IDS, ROWS):
                self._notes.add(entry.key, f"its {name!r} was left out, as a dump has no place for it")
        return [columns[name] for name in names] or [None]

    def _optimizer(self, table: StoredEntry) -> tuple[Sequence[ArraySource | None], dict[str, Any]]:
        key, record = table.entry.key, table.entry.optimizer
        if not record:
            return [], {}
        settings = {name: value for name, value in record.hyperparameters.items() if value is not None}
        if record.kind not in _NEEDED or any(map(settings.get, _OTHER_UPDATES)):
            self._warnings.add(
                key, f"its {record.kind} optimizer was left out, as DynamicEmb has none like it"
            )
            return [], {}
        is_adamw = record.kind == "adam" and settings.get("weight_decay_mode") == "decoupled"
        if settings.get("weight_decay") and not is_adamw:
            self._warnings.add(
                key, "its weight decay was left out, as DynamicEmb has only Adam's decoupled one"
            )
            settings["weight_decay"] = 0.0
        settings = {"initial_accumulator_value": 0.0, "iters": record.step} | settings
        names = _NEEDED[record.kind]
        arguments = {name: settings[name] for name in names if settings.get(name) is not None}
        if missing := [name for name in names if name not in arguments]:
            self._warnings.add(key, f"it has no {', '.join(missing)}; add that to its {ARGUMENTS[1:]}")
        state: list[ArraySource | None] = []
        for name in KINDS[record.kind].slots:
            if name not in record.slots:
                continue
            source, bounds = table.slot(name), record.slots[name].column_bounds
            if bounds and len(bounds) > 2:
                self._notes.add(key, f"its {name!r} is the mean over its {len(bounds) - 1} column shards")
                source = Regrouped(source, bounds, (0, bounds[-1]))
            state.append(source)
        opt_type = next(name for name, kind in OPTIMIZERS.items() if kind == record.kind)
        return state, {"opt_type": opt_type, **arguments}

    def write(self, folder: Path, progress: Progress | None) -> None:
        meter = Meter(progress, self.bytes)
        for dump in self._dumps.values():
            (folder / dump.path).parent.mkdir(parents=True, exist_ok=True)
            (folder / (dump.path + ARGUMENTS)).write_text(json.dumps(dump.arguments, indent=4))
            for item in (dump.keys_item, *dump.items):
                for rank in range(self._ranks):
                    (folder / dynamicemb.file_name(dump.path, item, rank, self._ranks)).touch()
            self._write_rows(folder, dump, meter)

    def _write_rows(self, folder: Path, dump: _TableFiles, meter: Meter) -> None:
        row_ids, key, disputed = dump.table.row_ids(), dump.table.entry.key, 0
        assert row_ids
        for ids, rows in row_ids.in_row_order(max(1, _BATCH_BYTES // dump.row_bytes)):
            keys = ids.view(np.int64)
            if (reserved := (keys >= -4) & (keys < 0)).any():
                raise UnsupportedError(f"DynamicEmb reserves the key of the id {ids[reserved][0]}", table=key)
            blocks = {dump.keys_item: keys}
            for item, (dtype, sources) in dump.items.items():
                parts = (
                    dtypes.to_readable(read_chosen(each, rows), each.dtype) if each else np.zeros(len(keys))
                    for each in sources
                )
                blocks[item] = np.hstack([part.astype(dtype).reshape(len(keys), -1) for part in parts])
            is_hashed = dump.arguments["dist_type"] == _HASHED
            routed = _murmur3(keys) if is_hashed else keys.view(np.uint64)
            looked_up, loaded = (routed % self._ranks).astype(np.int64), keys % self._ranks
            disputed += int(np.count_nonzero(looked_up != loaded))
            self._append(folder, dump.path, blocks, looked_up if is_hashed else loaded)
            meter.advance(len(keys) * dump.row_bytes)
        if disputed:
            text = "are looked up on another rank than the one that DynamicEmb's loader keeps them on"
            self._warnings.add(key, f"{disputed:,} of its keys {text}; check that the model finds them")

    def _append(self, folder: Path, path: str, blocks: Mapping[str, NDArray], owners: NDArray) -> None:
        order = np.argsort(owners, kind="stable")
        bounds = owners[order].searchsorted(np.arange(self._ranks + 1))
        for rank in np.flatnonzero(np.diff(bounds)).tolist():
            for item, values in blocks.items():
                with (folder / dynamicemb.file_name(path, item, rank, self._ranks)).open("ab") as file:
                    file.write(values[order[bounds[rank] : bounds[rank + 1]]].data)


def _count(table: StoredEntry) -> int:
    ids = table.row_ids()
    return ids.count() if ids else 0


def _murmur3(keys: NDArray) -> NDArray:
    """The 64-bit finalizer of MurmurHash3."""
    words = keys.astype(np.uint64)
    for factor in (0xFF51AFD7ED558CCD, 0xC4CEB9FE1A85EC53, 1):
        words ^= words >> np.uint64(33)
        words *= np.uint64(factor)
    return words
