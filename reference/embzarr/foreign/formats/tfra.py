"""The dumps of TensorFlow Recommenders Addons. Each optimizer slot is a hash table with keys of its own."""

import posixpath
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from embzarr.array.source import ArraySource
from embzarr.array.spool import PairSorter, Spool, Spooled
from embzarr.errors import UsageError
from embzarr.foreign.contents import Dump, KeyedTable, Notes, id_batches
from embzarr.foreign.dumps import KEY_TYPE, VALUE_TYPE, RankFiles, check_all_there
from embzarr.foreign.files import Files, damaged
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.optimizer import KINDS, OTHER_KIND, OptimizerRecord
from embzarr.format.row_space import KEY_ROWS, KEYS
from embzarr.messages import Note, listed
from embzarr.rows.id_index import BuiltIds, build_ids
from embzarr.rows.ids import StoredIds
from embzarr.rows.space import NO_ROW, IdSources

_NUMBER = "[0-9]{1,9}"
FILE = re.compile(
    rf"(.+)_mht_{_NUMBER}of({_NUMBER})_rank{_NUMBER}_size({_NUMBER})-(?:keys|values)", re.DOTALL
)
_OF_LAYER = "-parameter"
"""Ends the name of a Keras layer's table."""
_SLOT = re.compile(
    r".*_(m|v|vhat|accumulator|momentum|linear|rms|mg|accum_grad|accum_var|Adam|Adam_1|Adagrad)"
)
_KINDS = (
    ("adam", {"m": "exp_avg", "v": "exp_avg_sq"}),
    ("adam", {"m": "exp_avg", "v": "exp_avg_sq", "vhat": "max_exp_avg_sq"}),
    ("adam", {"Adam": "exp_avg", "Adam_1": "exp_avg_sq"}),
    ("adagrad", {"accumulator": "sum"}),
    ("adagrad", {"Adagrad": "sum"}),
)
"""Our kind, with our name for each of TensorFlow's slots."""


class _HashTable(NamedTuple):
    file: str
    keys: RankFiles
    values: RankFiles


def read(files: Files, paths: Sequence[str]) -> Dump:
    found: dict[str, list[re.Match[str]]] = defaultdict(list)
    for match in filter(None, map(FILE.fullmatch, paths)):
        found[match[1]].append(match)
    if len(folders := sorted(set(map(posixpath.dirname, found)))) > 1:
        raise UsageError(f"{listed(folders)} each hold a dump of TFRA's; name one of them")
    tables = {name: _hash_table(files, name, matches) for name, matches in found.items()}
    owners = {name: owner for name in tables if (owner := _owner(name, tables))}
    dump = Dump("TFRA", [], {}, [], {path for path in paths if FILE.fullmatch(path)})
    for name, table in tables.items():
        if name in owners:
            continue
        key = posixpath.basename(name).removesuffix(_OF_LAYER)
        slots = {each: tables[each] for each, owner in owners.items() if owner == name}
        kind, slots = _canonical(name, slots)
        record = OptimizerRecord(kind, dict.fromkeys(KINDS.get(kind, OTHER_KIND).hyperparameters), fused=True)
        state = partial(_joined_slots, key, table, slots)
        dump.tables.append(
            KeyedTable(
                key, key, table.keys, table.values, table.keys.heights, {}, record if slots else None, state
            )
        )
        dump.notes.append(
            Note(key, f"TFRA records no types; {KEY_TYPE} keys and {VALUE_TYPE} values are assumed")
        )
        if slots:
            dump.notes.append(Note(key, f"its optimizer is taken to be {kind}, by the names of its slots"))
    return dump


def _hash_table(files: Files, name: str, matches: Sequence[re.Match[str]]) -> _HashTable:
    shards, ranks = int(matches[0][2]), int(matches[0][3])
    expected = (
        f"{name}_mht_{shard + 1}of{shards}_rank{rank}_size{ranks}-{item}"
        for rank in range(ranks if shards else 0)
        for shard in range(shards)
        for item in ("keys", "values")
    )
    why = f"the table was dumped as {shards:,} shard(s) by each of {ranks:,} rank(s)"
    names = check_all_there(expected, (match[0] for match in matches), why)
    keys = RankFiles.of_keys(files, names[::2])
    return _HashTable(names[1], keys, keys.beside(names[1::2], VALUE_TYPE))


def _owner(name: str, tables: Mapping[str, _HashTable]) -> str | None:
    """The table of which this one is a slot."""
    fitting = [each for each in tables if name.startswith(f"{each}_") and not _owner(each, tables)]
    owner = max(fitting, key=len, default="")
    return owner if owner.endswith(_OF_LAYER) or _SLOT.fullmatch(name.removeprefix(owner)) else None


def _canonical(owner: str, slots: Mapping[str, _HashTable]) -> tuple[str, dict[str, _HashTable]]:
    """The kind, and the slots under its names. Those of any other optimizer keep their own."""
    own = {name.removeprefix(owner): table for name, table in slots.items()}
    short = {match[1]: table for name, table in own.items() if (match := _SLOT.fullmatch(name))}
    if len(short) < len(own):
        return "unknown", {name[1:]: table for name, table in own.items()}
    for kind, names in _KINDS:
        if names.keys() == short.keys():
            return kind, {names[name]: table for name, table in short.items()}
    return "unknown", short


def _joined_slots(
    key: str, table: _HashTable, slots: Mapping[str, _HashTable], ids: BuiltIds, spool: Spool, notes: Notes
) -> dict[str, ArraySource]:
    joined: dict[str, ArraySource] = {}
    rows, width = table.values.shape
    for name, slot in slots.items():
        if slot.keys.shape[0] and rows and slot.values.width != width:
            raise damaged(
                slot.file, f"its rows have {slot.values.width} values, and those of {table.file} {width}"
            )
        places, shared = _places(ids, slot, spool)
        joined[name] = _Gathered(slot.values, places, width)
        if shared < rows:
            notes.add(
                key, f"{rows - shared:,} of its keys were never trained, and get zeros for optimizer state"
            )
        if lost := slot.keys.shape[0] - shared:
            notes.add(
                key, f"the state {name!r} of {lost:,} keys was left out, as the table no longer has them"
            )
    return joined


def _places(ids: BuiltIds, slot: _HashTable, spool: Spool) -> tuple[ArraySource, int]:
    """For each of the table's rows, the slot's row of the same key; and how many have one."""
    record, sources = build_ids(id_batches(slot.keys), slot.file, Spool(spool.folder))
    theirs = StoredIds(record, slot.keys.shape[0], IdSources(slot.file, sources.__getitem__))
    by_row, shared = PairSorter(spool.folder), 0
    # In the order of the keys, so that each batch needs only a part of the slot's index.
    for keys, rows in zip(id_batches(ids.sources[KEYS]), id_batches(ids.sources[KEY_ROWS]), strict=True):
        by_row.add(rows, found := theirs.rows_of(keys, NO_ROW))
        shared += int(np.count_nonzero(found != NO_ROW))
    offset = spool.size
    for _, places in by_row.blocks():
        spool.append(places)
    return Spooled(spool, (ids.record.count,), "int64", offset), shared


class _Gathered(ArraySource):
    """A slot's rows in the order of its table's, with zeros for the keys that it lacks."""

    def __init__(self, values: ArraySource, places: ArraySource, width: int) -> None:
        self.shape, self.dtype = (*places.shape, width), values.dtype
        self._values, self._places = values, places

    def read(self, box: Box) -> NDArray:
        places = self._places.read(Box(box.offsets[:1], box.sizes[:1]))
        out = np.zeros(box.sizes, self.dtype)
        if (found := places != NO_ROW).any():
            out[found] = self._values.take(places[found], box)
        return out
