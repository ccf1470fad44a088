"""Give each table and dense tensor its part of the source's optimizers."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cache

from embzarr.errors import CheckpointError, UnsupportedError, UsageError
from embzarr.format.entries import OPTIMIZER_PREFIX
from embzarr.importers import keys, records
from embzarr.importers.groups import Group, read_groups
from embzarr.importers.options import ImportOptions
from embzarr.importers.outline import GROUPS, Outline, first_copy, is_tensor, load_leaf
from embzarr.importers.readers.contents import Contents, Copies, Path, dotted
from embzarr.importers.readers.tensors import Tensor
from embzarr.importers.records import Optimizer
from embzarr.importers.report import ImportReport
from embzarr.importers.slots import State, StateReader

NO_PARAMETER = Tensor((0,), "float32", [])
"""The value of an entry that holds only an optimizer's state."""


@dataclass
class Optimizers:
    by_key: dict[str, Optimizer] = field(default_factory=dict)
    unattached: dict[str, Optimizer] = field(default_factory=dict)
    """State that belongs to no tensor, under keys that a strict load accepts."""
    others: dict[Path, Copies] = field(default_factory=dict)
    """Leaves to keep in metadata."""


def read_optimizers(
    contents: Contents, outline: Outline, options: ImportOptions, report: ImportReport
) -> Optimizers:
    reader = _Reader(contents, outline, options, report)
    for prefix, paths in outline.optimizers.items():
        reader.add(prefix, paths)
    return reader.finish()


class _Reader:
    def __init__(self, contents: Contents, outline: Outline, options: ImportOptions, report: ImportReport):
        self._contents, self._outline, self._options, self._report = contents, outline, options, report
        self._weights = {key: first_copy(c) for key, c in (outline.tables | outline.dense).items()}
        self._known = set(outline.keys.values())
        self._by_ending: dict[str, list[str]] = defaultdict(list)
        for key in self._known:
            for ending in _endings(key):
                self._by_ending[ending].append(key)
        self._resolve = cache(self._key_for)
        self._states: dict[str, State] = {}
        self._owners: dict[str, Path] = {}
        self._group_leaves: dict[Path, dict[Path, Copies]] = defaultdict(dict)
        self._result = Optimizers()

    def _key_for(self, name: str) -> str | None:
        """An optimizer may name a parameter from a submodule, or with a CombinedOptimizer's prefix."""
        name = keys.without_wrappers(name)
        if name in self._known or name.isdigit():
            return None if name.isdigit() else name
        found = self._by_ending.get(name) or [e for e in _endings(name) if e in self._known][:1]
        if len(found) != 1:
            return None
        if name != f"module.{found[0]}":
            self._report.notes.add(found[0], "paired with optimizer state by the ending of its name")
        return found[0]

    def add(self, prefix: Path, paths: list[Path]) -> None:
        by_parameter: dict[str, list[Path]] = defaultdict(list)
        for path in paths:
            part, *below = path[len(prefix) :]
            if not below:
                message = "flatten_optimizer_state_dict is not supported; --weights-only imports the weights"
                raise UnsupportedError(message, table=dotted(prefix))
            if part == GROUPS:
                self._group_leaves[prefix][path] = load_leaf(self._contents, path)
            else:
                by_parameter[str(below[0])].append(path)
        for name, own in by_parameter.items():
            self._add_parameter(prefix, name, own)

    def _add_parameter(self, prefix: Path, name: str, paths: list[Path]) -> None:
        key, where = self._resolve(name), dotted(paths[0][: len(prefix) + 2])
        if key not in self._weights and self._options.tables:
            self._report.notes.add(where, "left out, as it is not the state of an imported tensor")
            return
        leaves = {path: load_leaf(self._contents, path) for path in paths}
        below = {path[len(prefix) + 2 :]: copies for path, copies in leaves.items()}
        if key is None or key not in self._weights or any(copy != {} for copy in below.get((), {}).values()):
            if any(map(is_tensor, leaves.values())):
                self._add_unattached(name, where, {path or ("value",): c for path, c in below.items()})
            else:
                self._result.others |= leaves
            return
        if key in self._owners:
            message = f"both {dotted(self._owners[key])!r} and {where!r} hold state for it"
            raise UnsupportedError(f"{message}; leave one out with --skip", table=key)
        self._owners[key] = paths[0][: len(prefix) + 2]
        self._states[key] = self._read(key, self._weights[key], below)

    def _read(self, key: str, weight: Tensor, leaves: dict[Path, Copies]) -> State:
        try:
            return StateReader(key, weight, key in self._outline.tables, self._contents, self._report).read(
                leaves
            )
        except CheckpointError as error:
            error.locate(table=key, file=self._contents.index_file)
            raise

    def _add_unattached(self, name: str, where: str, leaves: dict[Path, Copies]) -> None:
        is_wrapper = ("warmup",) in leaves  # TorchRec's WarmupOptimizer, under a made-up parameter
        key = OPTIMIZER_PREFIX + (name.rpartition(".")[2] if is_wrapper else where)
        while key in self._result.unattached:
            key += "+"
        state = self._read(key, NO_PARAMETER, leaves)
        self._result.unattached[key] = records.verbatim("wrapper" if is_wrapper else "unattached", state)
        if not is_wrapper:
            cause = "is keyed by position, not by name" if name.isdigit() else "names no single tensor"
            self._report.warnings.add(
                key, f"this optimizer state {cause}; it is kept, but no load will use it"
            )

    def _groups(self) -> dict[str, Group]:
        groups: dict[str, Group] = {}
        for prefix, leaves in self._group_leaves.items():
            below = {path[len(prefix) + 1 :]: copies for path, copies in leaves.items()}
            found = read_groups(below, self._holdings(), self._resolve)
            if None in found or any(group.doubtful for group in found.values()):
                self._result.others |= leaves  # what no record could take can still be looked up
            for key, group in found.items():
                if key and groups.setdefault(key, group) != group:
                    message = "two optimizers list it with different settings; leave one out with --skip"
                    raise UnsupportedError(message, table=key)
        return groups

    def finish(self) -> Optimizers:
        groups = self._groups()
        tables = {
            key: (self._weights[key], self._states.get(key), groups.get(key)) for key in self._outline.tables
        }
        self._result.by_key = records.for_tables(tables, self._options, self._report)
        for key in self._outline.dense:
            shape, state = self._weights[key].shape, self._states.get(key, State())
            if optimizer := records.for_dense(key, shape, state, groups.get(key), self._report):
                self._result.by_key[key] = optimizer
        if self._options.lr is not None and not self._result.by_key.keys() & self._outline.tables.keys():
            raise UsageError("the source has no optimizer for its tables, so --lr needs --optimizer")
        return self._result

    def _holdings(self) -> dict[int, frozenset[str]]:
        """The tables that may have a group on only some ranks, by the ranks that hold them."""
        held: dict[int, set[str]] = {rank: set() for rank in range(self._contents.world_size)}
        for key, copies in self._outline.tables.items():
            weight, state = first_copy(copies), self._states.get(key, State())
            if weight.sharded or (not self._contents.cuts_shards and state.fused is not False):
                for piece in weight.pieces:
                    held[piece.rank].add(key)
        if self._options.tables or self._options.skip:  # the tables that were left out have groups too
            for rank, tables in held.items():
                tables.add(str(rank))
        return {rank: frozenset(tables) for rank, tables in held.items()}


def _endings(key: str) -> Iterable[str]:
    """From the longest, each after a dot."""
    parts = key.split(".")[-64:]
    return (".".join(parts[start:]) for start in range(1, len(parts)))
