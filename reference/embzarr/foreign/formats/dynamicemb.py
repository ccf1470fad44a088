"""The dumps of DynamicEmb's hash tables, which TorchEasyRec also writes."""

import json
import posixpath
import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from embzarr.array.source import ArraySource
from embzarr.errors import UnsupportedError
from embzarr.foreign.contents import Dump, KeyedTable
from embzarr.foreign.dumps import VALUE_TYPE, RankFiles, check_all_there
from embzarr.foreign.files import Files, damaged, parsing
from embzarr.format.optimizer import KINDS, OptimizerRecord
from embzarr.format.root import check_step
from embzarr.messages import Note

TOOL, METADATA = "DynamicEmb", "dynamicemb"
OPTIMIZERS = {
    "sgd": "sgd",
    "adam": "adam",
    "exact_adagrad": "adagrad",
    "exact_row_wise_adagrad": "rowwise_adagrad",
}
"""Our kind for each `opt_type`."""
HYPERPARAMETERS = ("lr", "eps", "beta1", "beta2", "weight_decay", "initial_accumulator_value")
SCORE, COUNTER = "score", "_counter"
ARGUMENTS = "_opt_args.json"
_ITEMS = "emb_keys|emb_values|emb_scores|emb_opt_values|counter_keys|counter_frequencies"
FILE = re.compile(rf"(.+?)_({_ITEMS})\.rank_[0-9]{{1,9}}\.world_size_([1-9][0-9]{{0,8}})", re.DOTALL)


def file_name(table: str, item: str, rank: int, world_size: int) -> str:
    return f"{table}_{item}.rank_{rank}.world_size_{world_size}"


def read(files: Files, paths: Sequence[str]) -> Dump:
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for match in filter(None, map(FILE.fullmatch, paths)):
        found[match[1]][match[2]].append(match[0])
    dump = Dump(TOOL, [], {METADATA: {}}, [], {path for path in paths if FILE.fullmatch(path)})
    described = [path.removesuffix(ARGUMENTS) for path in paths if path.endswith(ARGUMENTS)]
    for table in described:
        if found and table not in found:
            raise damaged(table + ARGUMENTS, "the files of this table's keys and values are missing")
    uses = Counter(map(posixpath.basename, found))
    for table, items in found.items():
        folder, name = posixpath.split(table)
        arguments = _arguments(files, table + ARGUMENTS)
        key = name if uses[name] == 1 else table
        dump.files.add(table + ARGUMENTS)
        tables = _tables(files, key, name, _by_rank(table, items), arguments, dump.notes)
        module = posixpath.basename(folder).removeprefix("model.")
        dump.tables.extend(each._replace(module=module) for each in tables)
        dump.metadata[METADATA][key] = {"folder": folder, "opt_args": arguments}
    return dump


def _by_rank(table: str, items: Mapping[str, list[str]]) -> dict[str, list[str]]:
    world_size = int(next(iter(items.values()))[0].rpartition("_")[2])
    needed = ["emb_keys", "emb_values", *items]
    if any(item.startswith("counter") for item in items):
        needed += ["counter_keys", "counter_frequencies"]
    why = f"the table was dumped by {world_size:,} ranks"
    return {
        item: check_all_there(
            (file_name(table, item, rank, world_size) for rank in range(world_size)), items.get(item, ()), why
        )
        for item in dict.fromkeys(needed)
    }


def _arguments(files: Files, path: str) -> dict[str, Any]:
    with parsing(path):
        arguments = json.loads(files.read_all(path))
        if not isinstance(arguments, dict) or not isinstance(arguments.get("opt_type", ""), str):
            raise ValueError("it is not an object of an optimizer's arguments")
        if any(not isinstance(arguments.get(name), int | float | None) for name in HYPERPARAMETERS):
            raise ValueError("a hyperparameter is not a number")
    return arguments


def _tables(
    files: Files,
    key: str,
    name: str,
    items: Mapping[str, list[str]],
    arguments: Mapping[str, Any],
    notes: list[Note],
) -> Iterator[KeyedTable]:
    keys = RankFiles.of_keys(files, items["emb_keys"])
    if arguments.get("dist_type") == "continuous" and len(keys.heights) > 1:
        message = (
            "its dist_type is 'continuous', under which each rank numbers its own keys, so they are not ids"
        )
        raise UnsupportedError(message, table=key, file=items["emb_keys"][0])
    weight = keys.beside(items["emb_values"], VALUE_TYPE)
    columns: dict[str, ArraySource] = {}
    if "emb_scores" in items:
        scores = keys.beside(items["emb_scores"], "int64")
        if (count := scores.width) > 2:
            raise damaged(items["emb_scores"][0], f"it has {count} scores for each key, and not one or two")
        columns = {f"{SCORE}_{n}" if count > 1 else SCORE: scores.part(n) for n in range(count)}
    kind, slots = OPTIMIZERS.get(arguments.get("opt_type", "")), {}
    state_files = items.get("emb_opt_values", [])
    if kind and state_files:
        names = () if kind == "sgd" else KINDS[kind].slots  # in the order in which a row has them
        width = 1 if KINDS[kind].per_block else weight.width
        state = keys.beside(state_files, VALUE_TYPE, len(names) * width)
        slots = {slot: state.part(slice(n * width, (n + 1) * width)) for n, slot in enumerate(names)}
    elif any(map(files.size, state_files)):
        raise UnsupportedError(f"the optimizer {arguments.get('opt_type')!r} is not supported", table=key)
    elif kind not in (None, "sgd"):
        notes.append(Note(key, f"it was dumped without its {kind} state, so that will start afresh"))
    record = _record(kind, arguments, has_state=bool(slots)) if kind else None
    yield KeyedTable(key, name, keys, weight, keys.heights, columns, record, lambda *_: slots)
    if "counter_keys" in items:
        counted = RankFiles.of_keys(files, items["counter_keys"])
        counts = counted.beside(items["counter_frequencies"], "int64", 1)
        notes.append(Note(key + COUNTER, f"this table has the counts by which keys are admitted to {key!r}"))
        yield KeyedTable(key + COUNTER, name + COUNTER, counted, counts, counted.heights)


def _record(kind: str, arguments: Mapping[str, Any], has_state: bool) -> OptimizerRecord:
    settings: dict[str, Any] = dict.fromkeys(KINDS[kind].hyperparameters)
    settings["weight_decay"] = 0.0
    if kind == "sgd":
        settings["momentum"] = 0.0
    settings |= {name: arguments[name] for name in HYPERPARAMETERS if name in arguments}
    settings["weight_decay_mode"] = "decoupled" if settings["weight_decay"] else "none"
    step = check_step(arguments.get("iters"), "its iters") if has_state else None
    return OptimizerRecord(kind, settings, step, fused=True)
