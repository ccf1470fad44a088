"""Give each parameter its state and its group's settings, laid out by the parameter's rows and columns."""

from collections import defaultdict
from dataclasses import dataclass, field
from functools import cache
from typing import Any, NamedTuple

from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.foreign.contents import (
    ANY_RANK,
    Copies,
    KeyPath,
    Leaves,
    SourceContents,
    dotted,
    one_value,
    plain,
    skip_argument,
)
from embzarr.foreign.files import located
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.param_groups import ParamGroup, Resolver, read_all_groups
from embzarr.foreign.importing.sections import GROUPS, Sections, without_wrappers
from embzarr.foreign.tensors import ForeignArray
from embzarr.format.entries import OPTIMIZER_PREFIX
from embzarr.format.geometry import Box, Shape, ceil_div
from embzarr.format.names import short_name
from embzarr.format.optimizer import KINDS

EMPTY_VALUE = ForeignArray((0,), "float32", [])
"""The value of an entry that holds only an optimizer's state."""
_BY_POSITION = "unattached"
_WEIGHTS_ONLY = "weights_only=True imports the weights without any optimizer state"
_OR_WEIGHTS_ONLY = ", or pass weights_only=True to leave out all optimizer state"


@dataclass
class ParamState:
    """Under the source's names, less a fused optimizer's `<table>.` prefix."""

    fused: bool | None = None
    arrays: dict[str, ForeignArray] = field(default_factory=dict)
    column_bounds: dict[str, Shape] = field(default_factory=dict)
    """For the arrays that have one value per row and column block."""
    step: int | None = None
    values: dict[str, Any] = field(default_factory=dict)

    def slot_name(self, name: str, kind: str) -> str:
        """TorchRec calls a fused optimizer's first state momentum1, whatever it holds."""
        return KINDS[kind].slots[0] if self.fused and name == "momentum1" else name


class OptimizerStates(NamedTuple):
    states: dict[str, ParamState]
    groups: dict[str, ParamGroup]
    unattached: dict[str, tuple[str, ParamState]]
    """The kind and state of what belongs to no tensor, under keys that a strict load accepts."""
    others: Leaves
    """What to keep in metadata."""

    def may_hold_by_position(self, weight: ForeignArray) -> bool:
        """Whether state that only a load can match has the shape of this tensor."""
        states = (state for kind, state in self.unattached.values() if kind == _BY_POSITION)
        return weight.tensor_shape in {a.tensor_shape for state in states for a in state.arrays.values()}


def read_optimizers(
    contents: SourceContents, sections: Sections, options: ImportOptions, report: ImportReport
) -> OptimizerStates:
    if options.weights_only:
        for prefix in sections.optimizers:
            report.notes.add(dotted(prefix) or "state", "left out by weights_only=True")
        return OptimizerStates({}, {}, {}, {})
    resolve = _resolver(sections.keys, report)
    imported = sections.tables | sections.dense
    names = (without_wrappers(dotted(path)) for path in contents.leaves.keys() - set(sections.paths))
    skipped = {ending for name in names for ending in (name, *_endings(name))}
    states = {}
    others: Leaves = {}
    owners: dict[str, str] = {}
    unattached: dict[str, tuple[str, ParamState]] = {}
    for where, paths in _by_parameter(sections).items():
        name, key = str(where[-1]), resolve(str(where[-1]))
        if key not in imported and options.tables:
            cause = "positions need the whole model" if name.isdigit() else "its tensor is not imported"
            report.notes.add(dotted(where), f"left out by tables=, as {cause}")
            continue
        if key is None and not name.isdigit() and without_wrappers(name).removeprefix("module.") in skipped:
            report.notes.add(dotted(where), "left out, as skip= left out its tensor")
            continue
        leaves = {path[len(where) :]: contents.load(path) for path in paths}
        is_dict = all(copy == {} for copy in leaves.get((), Copies()).values())
        if key is not None and key in imported and is_dict:
            if key in owners:
                message = f"both {owners[key]!r} and {dotted(where)!r} hold state for it"
                raise UnsupportedError(f"{message}; leave one out with skip=", table=key)
            owners[key] = dotted(where)
            weight = imported[key].first
            states[key] = _read_state(key, weight, key in sections.tables, leaves, contents)
        elif any(copies.is_array for copies in leaves.values()):
            key, kind = _unattached_key(where, leaves)
            while key in unattached:
                key += "+"
            leaves = {path or ("value",): copies for path, copies in leaves.items()}
            unattached[key] = kind, _read_state(key, EMPTY_VALUE, False, leaves, contents)
            if kind == _BY_POSITION:
                report.notes.add(key, "this state is keyed by position, by which a load matches it")
        else:
            others.update(zip(paths, leaves.values(), strict=True))
    rank_tables = _tables_by_rank(contents, sections, states, options)
    groups, unused = read_all_groups(contents, sections, rank_tables, resolve)
    return OptimizerStates(states, groups, unattached, others | unused)


def _unattached_key(where: KeyPath, leaves: Leaves) -> tuple[str, str]:
    """The key and kind of the entry for state that belongs to no tensor."""
    name = str(where[-1])
    if ("warmup",) in leaves:  # TorchRec's WarmupOptimizer, under a made-up parameter
        return OPTIMIZER_PREFIX + name.rpartition(".")[2], "wrapper"
    if name.isdigit():
        return OPTIMIZER_PREFIX + dotted(where), _BY_POSITION
    raise UnsupportedError(
        "this optimizer state names no single tensor, so no load could use it; leave it out with "
        f"{skip_argument(where)}, or all optimizer state with weights_only=True",
        table=dotted(where),
    )


def _by_parameter(sections: Sections) -> dict[KeyPath, list[KeyPath]]:
    """The leaves below each `<optimizer>.state.<parameter>`."""
    found = defaultdict(list)
    for prefix, paths in sections.optimizers.items():
        for path in paths:
            if path[len(prefix)] != GROUPS:
                found[path[: len(prefix) + 2]].append(path)
    return found


def _resolver(keys: set[str], report: ImportReport) -> Resolver:
    """An optimizer may name a parameter from a submodule, or with a CombinedOptimizer's prefix."""
    by_ending = defaultdict(list)
    for key in keys:
        for ending in _endings(key):
            by_ending[ending].append(key)

    @cache
    def resolve(name: str) -> str | None:
        name = without_wrappers(name)
        if name.isdigit():
            return None
        if name in keys:
            return name
        found = by_ending.get(name) or [ending for ending in _endings(name) if ending in keys][:1]
        if len(found) != 1:
            return None
        if name != f"module.{found[0]}":
            report.notes.add(found[0], "paired with optimizer state by the ending of its name")
        return found[0]

    return resolve


def _endings(key: str) -> list[str]:
    """From the longest, each after a dot."""
    parts = key.split(".")[-64:]
    return [".".join(parts[start:]) for start in range(1, len(parts))]


def _read_state(
    key: str, weight: ForeignArray, is_table: bool, leaves: Leaves, contents: SourceContents
) -> ParamState:
    """`leaves` are by their path below the parameter's name."""
    named: dict[str, Leaves] = {}
    for path, leaf in leaves.items():
        if path and leaf.is_array:
            named[dotted(path)] = {(): leaf}
        elif path:
            named.setdefault(str(path[0]), {})[path[1:]] = leaf
    if not named:
        return ParamState()
    prefix = f"{short_name(key)}."
    fused = is_table and f"{prefix}momentum1" in named
    state, lost = ParamState(fused), []
    with located(table=key, file=contents.index_file):
        for name, below in named.items():
            if fused:
                name = name.removeprefix(prefix)
            copies = below.get(())
            is_step = name == ("iter" if fused else "step")
            if copies and is_step and (steps := _steps(key, weight, copies, fused)):
                state.step = int(max(steps))
                if min(steps) != state.step:
                    found = f"its optimizer is at steps {int(min(steps))} and {state.step} on different ranks"
                    raise InvalidCheckpointError(f"{found}; give the files of one save{_OR_WEIGHTS_ONLY}")
                continue
            if not (copies and copies.is_array):
                state.values[name] = one_value(key, below, _OR_WEIGHTS_ONLY)
                continue
            if fused:
                array, bounds = _fused(name, copies.replica(key, _OR_WEIGHTS_ONLY), weight, contents)
            elif not (is_table and _is_rank_local(copies.first, weight)):
                array, bounds = _whole(name, copies.replica(key, _OR_WEIGHTS_ONLY), weight)
            elif missing := _lost_shards(copies, weight, contents):
                lost.append(f"{name!r} lacks {missing}")
                continue
            else:
                array, bounds = _rank_local(name, copies, weight, contents)
            state.arrays[name] = array
            if bounds:
                state.column_bounds[name] = bounds
        if lost:
            raise InvalidCheckpointError(
                f"the source has lost optimizer state: {'; '.join(lost)}. The table is sharded but a torch "
                f"optimizer trained it, and {contents.tool} took the ranks' states for replicas and "
                f"kept only one. {_WEIGHTS_ONLY}"
            )
    return state


def _steps(key: str, weight: ForeignArray, copies: Copies, fused: bool) -> list[float]:
    """Each shard's step. There are none if any value is not a count."""
    holders = {part.rank for part in weight.filled} if weight.sharded else set()
    steps = []
    for rank in holders.intersection(copies) or copies:  # a rank with no shard never steps
        value = plain(key, copies[rank])
        steps += value if isinstance(value, list) and (fused or len(value) == 1) else [value]
    are_counts = all(type(step) in (int, float) and 0 <= step < 2**53 and step == int(step) for step in steps)
    return steps if are_counts else []


def _whole(name: str, array: ForeignArray, weight: ForeignArray) -> tuple[ForeignArray, Shape | None]:
    shape = weight.tensor_shape
    if weight.sharded and not array.sharded and array.tensor_shape not in ((), shape):
        raise UnsupportedError(
            f"its optimizer's {name!r} is one rank's part, with no offsets; {_WEIGHTS_ONLY}"
        )
    per_row = len(shape) == 2 and shape[1] > 1 and array.shape == (shape[0], 1)
    return array, (0, shape[1]) if per_row else None


def _fused(
    name: str, array: ForeignArray, weight: ForeignArray, contents: SourceContents
) -> tuple[ForeignArray, Shape | None]:
    """Row-wise state is its column blocks' vectors, end to end from left to right."""
    rows = weight.shape[0]
    if array.shape == weight.shape:
        return array, None
    if len(array.tensor_shape) != 1 or not rows or array.size % rows:
        shapes = f"has the shape {array.tensor_shape}, and the table {weight.shape}"
        raise InvalidCheckpointError(f"its optimizer's {name!r} {shapes}; {_WEIGHTS_ONLY}")
    bounds = _column_bounds(weight, array.size // rows, contents)
    parts = []
    for stored in array.filled:
        for box in stored.box.slabs(rows):
            block, top = divmod(box.offsets[0], rows)
            column = Box((top, block), (box.sizes[0], 1))
            parts.append(stored.part(box).placed_at(column, strides=(stored.strides[0], 0)))
    array = ForeignArray.tiled((rows, len(bounds) - 1), array.dtype, parts)
    shards = contents.shards_of(weight, bounds)
    if len(bounds) > 2 and any(box.offsets[0] for box, _ in shards):
        # A grid's state follows the order of its plan, which need not be the order of the rows.
        for part in parts:
            top, block = part.box.offsets
            cell = Box((top, bounds[block]), part.box.sizes)
            if not any(rank == part.rank and box.overlap(cell) == cell for box, rank in shards):
                raise UnsupportedError(
                    f"the grid's {name!r} is not in the order of its rows; {_WEIGHTS_ONLY}"
                )
    return array, bounds


def _is_rank_local(array: ForeignArray, weight: ForeignArray) -> bool:
    """A torch optimizer sees a sharded table as one rank's shards, and its state has no offsets."""
    if array.sharded or not array.tensor_shape:
        return False
    return weight.sharded or (array.size == 0 and weight.size > 0)


def _lost_shards(copies: Copies, weight: ForeignArray, contents: SourceContents) -> str:
    if ANY_RANK in copies:
        return "the rows of all ranks but one, and the source does not say which"
    lost = []
    for box, rank in contents.shards_of(weight):
        if box.volume and not (rank in copies and copies[rank].size):
            (top, left), (bottom, right) = box.offsets, box.ends
            columns = f" of columns {left} to {right - 1}" if box.sizes[1] < weight.shape[1] else ""
            lost.append(f"rows {top} to {bottom - 1}{columns}")
    more = f" and {len(lost) - 8} more shards" if len(lost) > 8 else ""
    return ", ".join(lost[:8]) + more


def _rank_local(
    name: str, copies: Copies, weight: ForeignArray, contents: SourceContents
) -> tuple[ForeignArray, Shape | None]:
    """Each rank's state is that of its shards, one below the other."""
    rows, width = weight.shape
    stacks: dict[int, ForeignArray] = {part.rank: copies[part.rank] for part in weight.filled}
    misfit = UnsupportedError(f"cannot tell which rows its optimizer's {name!r} belongs to; {_WEIGHTS_ONLY}")
    blocks, remainder = divmod(sum(stack.shape[0] for stack in stacks.values()), rows)
    types = {stack.dtype for stack in stacks.values()}
    if remainder or len(types) > 1 or any(len(stack.shape) != 2 for stack in stacks.values()):
        raise misfit
    bounds = _column_bounds(weight, blocks, contents)
    per_row = blocks < width and all(stack.shape[1] == 1 for stack in stacks.values())
    parts, used = [], dict.fromkeys(stacks, 0)
    for box, rank in contents.shards_of(weight, bounds):
        if not box.volume:
            continue
        top, left = box.offsets
        stack, start = stacks[rank], used[rank]
        used[rank] += box.sizes[0]
        columns = 1 if per_row else box.sizes[1]
        if left not in bounds or used[rank] > stack.shape[0] or stack.shape[1] != columns:
            raise misfit
        for stored in stack.filled:
            own = stored.box.overlap(stack.whole.with_rows(start, used[rank]))
            offsets = (top + own.offsets[0] - start, bounds.index(left) if per_row else left)
            parts.append(stored.part(own).placed_at(Box(offsets, own.sizes)))
    array = ForeignArray.tiled((rows, blocks if per_row else width), types.pop(), parts)
    return array, bounds if per_row else None


def _column_bounds(weight: ForeignArray, blocks: int, contents: SourceContents) -> Shape:
    """The bounds of the `blocks` column blocks that the optimizer's state shows the table to have had."""
    width = weight.shape[1]
    cuts = sorted({0, width} | {part.box.offsets[1] for part in weight.filled})
    if len(cuts) == blocks + 1:
        return tuple(cuts)
    # torchsnapshot cuts a shard by columns only where the shards are equal chunks of the columns.
    bounds = (*range(0, width, ceil_div(width, max(blocks, 1))), width)
    if contents.cuts_shards and len(bounds) == blocks + 1 and set(bounds) <= set(cuts):
        lefts = {box.offsets[1] for box, _ in contents.shards_of(weight, bounds)}
        if lefts == set(bounds[:-1]):
            return bounds
    raise UnsupportedError(
        f"its optimizer state has {blocks} column blocks, which its weights, cut at the columns {cuts}, "
        f"do not explain; {_WEIGHTS_ONLY}"
    )


def _tables_by_rank(
    contents: SourceContents, sections: Sections, states: dict[str, ParamState], options: ImportOptions
) -> dict[int, frozenset[str]]:
    """The tables that may have a group on only some ranks, by the ranks that hold them."""
    if options.tables or options.skip:  # the tables that were left out have groups too, so no ranks are alike
        return {rank: frozenset([str(rank)]) for rank in range(contents.world_size)}
    held: dict[int, set[str]] = {rank: set() for rank in range(contents.world_size)}
    for key, copies in sections.tables.items():
        weight = copies.first
        may_be_fused = key not in states or states[key].fused is not False
        if weight.sharded or (may_be_fused and not contents.cuts_shards):
            for part in weight.parts:
                held[part.rank].add(key)
    return {rank: frozenset(tables) for rank, tables in held.items()}
