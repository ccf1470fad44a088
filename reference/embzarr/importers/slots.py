"""Lay a parameter's optimizer state out as the format does: by the parameter's rows and columns."""

from dataclasses import dataclass, field
from typing import Any

from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.format.geometry import Box, Shape
from embzarr.format.names import short_name
from embzarr.importers.copies import all_same, one_tensor, one_value, plain
from embzarr.importers.outline import first_copy, is_tensor
from embzarr.importers.readers.contents import Contents, Copies, Path, dotted
from embzarr.importers.readers.tensors import ANY_RANK, Piece, Tensor
from embzarr.importers.report import ImportReport
from embzarr.importers.shards import column_bounds, shards_of

_WAY_OUT = "--weights-only imports the weights without any optimizer state"


@dataclass
class State:
    """Under the source's names, less a fused optimizer's `<table>.` prefix."""

    fused: bool | None = None
    tensors: dict[str, Tensor] = field(default_factory=dict)
    bounds: dict[str, Shape] = field(default_factory=dict)
    """For the tensors that have one value per row and column block."""
    step: int | None = None
    values: dict[str, Any] = field(default_factory=dict)


class StateReader:
    def __init__(self, key: str, weight: Tensor, is_table: bool, contents: Contents, report: ImportReport):
        self._key, self._weight, self._is_table = key, weight, is_table
        self._contents, self._report = contents, report

    def read(self, leaves: dict[Path, Copies]) -> State:
        """`leaves` are by their path below the parameter's name."""
        prefix = f"{short_name(self._key)}."
        named: dict[str, dict[Path, Copies]] = {}
        for path, leaf in leaves.items():
            if path and is_tensor(leaf):
                named[dotted(path)] = {(): leaf}
            elif path:
                named.setdefault(str(path[0]), {})[path[1:]] = leaf
        state = State(self._is_table and f"{prefix}momentum1" in named if named else None)
        lost = []
        for name, below in named.items():
            name, copies = name.removeprefix(prefix) if state.fused else name, below.get(())
            if copies and name == ("iter" if state.fused else "step") and self._take_step(state, copies):
                continue
            if not (copies and is_tensor(copies)):
                state.values[name] = one_value(self._key, below, self._report)
            elif state.fused:
                self._add_fused(state, name, one_tensor(self._key, copies, self._report, may_differ=False))
            elif not self._is_local(first_copy(copies)):
                self._add_whole(state, name, copies)
            elif missing := self._lost_boxes(copies):
                lost.append(f"{name!r} lacks {missing}")
            else:
                self._add_local(state, name, copies)
        if lost:
            raise InvalidCheckpointError(
                f"the source has lost optimizer state: {'; '.join(lost)}. The table is sharded but a torch "
                f"optimizer trained it, and {self._contents.tool} took the ranks' states for replicas and "
                f"kept only one. {_WAY_OUT}"
            )
        return state

    def _take_step(self, state: State, copies: Copies) -> bool:
        holders = {piece.rank for piece in self._weight.filled} if self._weight.sharded else set()
        steps = []
        for rank in holders.intersection(copies) or copies:  # a rank with no shard never steps
            value = plain(self._key, copies[rank])
            steps += value if isinstance(value, list) and (state.fused or len(value) == 1) else [value]
        if not steps or not all(type(s) in (int, float) and 0 <= s < 2**53 and s == int(s) for s in steps):
            return False
        state.step = int(max(steps))
        if not all_same(steps):
            self._report.warnings.add(
                self._key, "its shards are at different steps, and the highest was kept"
            )
        return True

    def _add_fused(self, state: State, name: str, tensor: Tensor) -> None:
        """Row-wise state is its column blocks' vectors, end to end from left to right."""
        rows = self._weight.shape[0]
        if tensor.shape == self._weight.shape:
            state.tensors[name] = tensor
            return
        if len(tensor.shape) != 1 or not rows or tensor.size % rows:
            shapes = f"has the shape {tensor.shape}, and the table {self._weight.shape}"
            raise InvalidCheckpointError(f"its optimizer's {name!r} {shapes}; {_WAY_OUT}")
        bounds = state.bounds[name] = column_bounds(self._weight, tensor.size // rows, self._contents)
        pieces = []
        for piece in tensor.filled:
            for box in piece.box.slabs(rows):
                block, top = divmod(box.offsets[0], rows)
                placed = Box((top, block), (box.sizes[0], 1))
                pieces.append(piece.part(box)._replace(box=placed, strides=(piece.strides[0], 0)))
        state.tensors[name] = Tensor((rows, len(bounds) - 1), tensor.dtype, pieces).covered()
        if len(bounds) > 2 and any(
            box.offsets[0] for box, _ in shards_of(self._weight, bounds, self._contents)
        ):
            self._check_grid(name, pieces, bounds)

    def _check_grid(self, name: str, pieces: list[Piece], bounds: Shape) -> None:
        """A grid's state follows the order of its plan, which need not be the order of the rows."""
        shards = shards_of(self._weight, bounds, self._contents)
        for piece in pieces:
            (top, block), (height, _) = piece.box
            cell = Box((top, bounds[block]), (height, 1))
            if not any(rank == piece.rank and box.overlap(cell) == cell for box, rank in shards):
                raise UnsupportedError(f"the grid's {name!r} is not in the order of its rows; {_WAY_OUT}")

    def _add_whole(self, state: State, name: str, copies: Copies) -> None:
        tensor = state.tensors[name] = one_tensor(self._key, copies, self._report, not self._is_table)
        shape = self._weight.shape
        if self._weight.sharded and not tensor.sharded and tensor.shape not in ((), shape):
            raise UnsupportedError(
                f"its optimizer's {name!r} is one rank's part, with no offsets; {_WAY_OUT}"
            )
        if len(shape) == 2 and shape[1] > 1 and tensor.shape == (shape[0], 1):
            state.bounds[name] = (0, shape[1])

    def _is_local(self, tensor: Tensor) -> bool:
        """A torch optimizer sees a sharded table as one rank's shards, and its state has no offsets."""
        if not self._is_table or tensor.sharded or not tensor.shape:
            return False
        return self._weight.sharded or (not tensor.size and bool(self._weight.size))

    def _lost_boxes(self, copies: Copies) -> str:
        if ANY_RANK in copies:
            return "the rows of all ranks but one, and the source does not say which"
        lost = [
            f"rows {box.offsets[0]} to {box.ends[0] - 1}"
            + f" of columns {box.offsets[1]} to {box.ends[1] - 1}" * (box.sizes[1] < self._weight.shape[1])
            for box, rank in shards_of(self._weight, (), self._contents)
            if box.volume and not (rank in copies and copies[rank].size)
        ]
        return ", ".join(lost[:8]) + f" and {len(lost) - 8} more shards" * (len(lost) > 8)

    def _add_local(self, state: State, name: str, copies: Copies) -> None:
        """Each rank's state is that of its shards, one below the other."""
        rows = self._weight.shape[0]
        stacks: dict[int, Tensor] = {piece.rank: copies[piece.rank] for piece in self._weight.filled}
        misfit = UnsupportedError(f"cannot tell which rows its optimizer's {name!r} belongs to; {_WAY_OUT}")
        blocks, remainder = divmod(sum(stack.shape[0] for stack in stacks.values()), rows)
        if remainder or any(len(stack.shape) != 2 for stack in stacks.values()):
            raise misfit
        bounds = column_bounds(self._weight, blocks, self._contents)
        per_row = all(stack.shape[1] == 1 for stack in stacks.values()) and blocks < self._weight.shape[1]
        pieces, used = [], dict.fromkeys(stacks, 0)
        for box, rank in shards_of(self._weight, bounds, self._contents):
            if not box.volume:
                continue
            if box.offsets[1] not in bounds:
                raise misfit
            (top, left), height = box.offsets, box.sizes[0]
            stack, start = stacks[rank], used[rank]
            used[rank] += height
            if used[rank] > stack.shape[0] or stack.shape[1] != (1 if per_row else box.sizes[1]):
                raise misfit
            for piece in stack.filled:
                part = piece.box.overlap(Box((start, 0), (height, stack.shape[1])))
                offsets = (top + part.offsets[0] - start, (bounds.index(left) if per_row else left))
                pieces.append(piece.part(part)._replace(box=Box(offsets, part.sizes)))
        if len(types := {stack.dtype for stack in stacks.values()}) > 1:
            raise misfit
        shape = (rows, blocks) if per_row else self._weight.shape
        state.tensors[name] = Tensor(shape, types.pop(), pieces).covered()
        if per_row:
            state.bounds[name] = bounds
