"""What every format's reader is given, and what it returns: the leaves of a nested state dict."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

from embzarr.array.source import ArraySource
from embzarr.array.spool import Spool
from embzarr.errors import CheckpointError, InvalidCheckpointError, UnsupportedError
from embzarr.foreign.files import Files, TemporaryStore
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.format.optimizer import OptimizerRecord
from embzarr.messages import Note
from embzarr.rows.id_index import BuiltIds

ANY_RANK = -1
"""Stands for the writer of something that the source does not attribute to a rank."""
MAX_PATH_PARTS = 40
MAX_PLAIN_ELEMENTS = 2**16
"""A tensor up to this size can become a list."""
_MAX_COUNTER_ELEMENTS = 2**14
_ID_BATCH_BYTES = 2**21

KeyPath = tuple[str | int, ...]
"""The keys that lead to a leaf."""
ByRank = dict[int, Any]
"""A leaf's ForeignArray or plain value, by the rank that wrote it. A sharded tensor counts once."""
LazyLeaves = dict[KeyPath, Callable[[], ByRank]]
Ids = Iterable[Any]
"""Batches of ids, in the order of the rows."""


class ListIndex(int):
    """A place in a list, as opposed to an integer key of a dict."""


class Respelled:
    """A plain value that stands for one that `metadata` cannot hold, such as a list for an array."""

    original: Any
    """None if it is of a type that only a pickle can hold."""


_RESPELLED = {kind: type(kind.__name__, (kind, Respelled), {}) for kind in (list, dict, str, int, float)}


def respelled(plain: Any, original: Any) -> Any:
    if type(plain) not in _RESPELLED:
        return plain
    value = _RESPELLED[type(plain)](plain)
    value.original = original
    return value


def original_of(value: Any) -> Any:
    """With each `Respelled` inside it put back."""
    if isinstance(value, Respelled):
        if value.original is None:
            raise UnsupportedError(f"{value!r:.80} was of a type that only a pickle can hold")
        return value.original
    if isinstance(value, list | tuple):
        return type(value)(map(original_of, value))
    if isinstance(value, dict):
        return type(value)({key: original_of(item) for key, item in value.items()})
    return value


class Notes(list[Note]):
    def add(self, key: str, text: str) -> None:
        self.append(Note(key, text))


class Copies(ByRank):
    """A leaf that has been loaded. But for `is_array`, its methods are for tensors."""

    @property
    def is_array(self) -> bool:
        return all(isinstance(copy, ForeignArray) for copy in self.values())

    @property
    def first(self) -> ForeignArray:
        array: ForeignArray = self[min(self)]
        return array

    @property
    def could_be_weights(self) -> bool:
        """As opposed to a scalar, some counters or a generator's state."""
        if not self.is_array:
            return False
        is_counters = self.first.dtype not in dtypes.FLOATS and 0 < self.first.size <= _MAX_COUNTER_ELEMENTS
        return self.first.tensor_shape != () and not is_counters

    @cached_property
    def differing_rank(self) -> int | None:
        """A rank whose copy is not the same as the first."""
        first = self.first
        differing = (rank for rank, copy in self.items() if copy is not first and not first.same_bytes(copy))
        return next(differing, None)

    def replica(self, key: str, remedy: str = "") -> ForeignArray:
        """The tensor, which must be the same on all ranks."""
        if (rank := self.differing_rank) is None:
            return self.first
        first_file, file = (copy.parts[0].data.file for copy in (self.first, self[rank]))
        message = (
            f"rank {rank}'s copy differs from rank {min(self)}'s in {first_file}: the files are from "
            f"different saves, one is damaged, or the ranks were not replicas; "
            f"give the files of one save{remedy}"
        )
        raise InvalidCheckpointError(message, file=file, table=key)


Leaves = dict[KeyPath, Copies]


class KeyedTable(NamedTuple):
    """A hash table's rows, in the order in which its ranks dumped them."""

    key: str
    name: str
    ids: ArraySource
    weight: ArraySource
    heights: Sequence[int]
    """The rows of each rank."""
    columns: Mapping[str, ArraySource] = {}
    optimizer: OptimizerRecord | None = None
    """Without its slots."""
    slots: Callable[[BuiltIds, Spool, Notes], Mapping[str, ArraySource]] = lambda *_: {}
    """Puts their rows in the order of the table's ids."""
    module: str = ""
    """The path of the module that held it, if the dump says."""


class Dump(NamedTuple):
    tool: str
    tables: list[KeyedTable]
    metadata: dict[str, dict[str, Any]]
    notes: list[Note]
    files: set[str]
    """Those that are a part of it."""


def id_batches(ids: ArraySource) -> Iterator[NDArray]:
    return map(ids.read, ids.slabs(ids.whole, _ID_BATCH_BYTES))


@dataclass(frozen=True)
class SourceContents:
    tool: str
    files: Files
    index_file: str
    leaves: LazyLeaves
    """Lazy, so that what the user leaves out need not be readable."""
    world_size: int = 1
    cuts_shards: bool = False
    """Whether the tool may store one shard as several boxes."""
    has_rank_copies: bool = False
    """Whether each rank stored its own copy of a leaf, as opposed to one rank for all."""
    rank_files: Mapping[int, str] = field(default_factory=dict)
    """Where each rank wrote a file by itself, so that only their values say if they are of one save."""
    folders: Sequence[str] = ()
    """Folders that were saved one by one, and so may not be of one save. Each path starts with one's name."""
    missing_ranks: str | None = None
    """A sentence that says which ranks are missing from `rank_files`."""
    table_name: str | None = None
    """For a format that holds a single table, under no name or one that says nothing about it."""
    ids: Callable[[], Ids | None] | None = None
    """The real id of each row, where the format has a place for them. Then it has also obeyed `ids=`."""
    columns: Mapping[str, ForeignArray] = field(default_factory=dict)
    """Further values of each row, where the format has a place for them."""
    keyed: Sequence[KeyedTable] = ()
    """The tables of a dump of hash tables."""
    metadata: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    """What files hold beside their tensors, by its name and then by the file."""
    indexed_files: Collection[str] = ()
    """Those that were read because `index_file` names them, in a folder that may hold others."""
    notes: Sequence[Note] = ()
    warnings: Sequence[Note] = ()

    def load(self, path: KeyPath) -> Copies:
        try:
            return Copies(self.leaves[path]())
        except CheckpointError as error:
            if isinstance(error, UnsupportedError):
                error.message += f"; {skip_argument(path)} leaves it out"
            error.table = dotted(path)
            raise

    def shards_of(self, weight: ForeignArray, bounds: Collection[int] = ()) -> list[tuple[Box, int]]:
        """Boxes and ranks, as stored. A rank's adjoining parts are one shard, unless `bounds` cut them."""
        shards: list[tuple[Box, int]] = []
        for part in weight.parts:
            box = part.box
            if self.cuts_shards and shards and shards[-1][1] == part.rank and box.volume:
                last = shards[-1][0]
                (top, left), (bottom, right) = last.offsets, last.ends
                below = box.offsets == (bottom, left) and box.sizes[1] == last.sizes[1]
                beside = box.offsets == (top, right) and box.sizes[0] == last.sizes[0]
                if below or (beside and right not in bounds):
                    shards.pop()
                    box = Box(last.offsets, (box.ends[0] - top, box.ends[1] - left))
            shards.append((box, part.rank))
        return shards


class SourceFiles(NamedTuple):
    files: Files
    names: Sequence[str]
    """The parts to read. There are none if `files` is a folder with one of the format's markers."""
    table_name: str
    """For a table that has no name of its own."""
    ids: str | None
    """The name that the user gave for what holds the ids."""
    temporary: TemporaryStore


class Format(NamedTuple):
    """How a format is recognised and read."""

    read: Callable[[SourceFiles], SourceContents]
    recognises: Callable[[Files, str, bytes], bool]
    """Whether a file belongs to the format, by its name and its first bytes."""
    suffixes: tuple[str, ...] = ()
    markers: tuple[str, ...] = ()
    """For a format that is a folder, the files that show it to be one. The first is its index."""
    parts_in: Callable[[Files], list[str]] | None = None
    """For a format whose sources may have several parts, finds those in a folder."""


def dotted(path: KeyPath) -> str:
    return ".".join(map(str, path))


def skip_argument(*paths: KeyPath) -> str:
    return f"skip={list(map(dotted, paths))!r}"


def stem(file: str) -> str:
    """The name for a table that has only its file's."""
    name = file.rpartition("/")[2].removesuffix(".gz")
    return name.rpartition(".")[0] or name


def nest(leaves: Mapping[KeyPath, Any]) -> Any:
    """Put leaves back into dicts and lists."""
    if () in leaves:
        return leaves[()]
    children: dict[str | int, dict[KeyPath, Any]] = {}
    for path, value in leaves.items():
        children.setdefault(path[0], {})[path[1:]] = value
    if children and all(isinstance(key, ListIndex) and key < len(children) for key in children):
        return [nest(children[place]) for place in range(len(children))]
    return {int(key) if isinstance(key, int) else key: nest(child) for key, child in children.items()}


def plain(key: str, value: Any) -> Any:
    if not isinstance(value, ForeignArray):
        return value
    if max(value.size, *value.shape) > MAX_PLAIN_ELEMENTS:
        raise UnsupportedError("a tensor this large has no place here; leave it out with skip=", table=key)
    return value.tolist()


def all_same(values: Iterable[Any]) -> bool:
    return len({repr(value) for value in values}) <= 1  # unlike ==, this holds for NaN


def one_value(key: str, leaves: Leaves, remedy: str = "") -> Any:
    """That which all ranks saved, nested again."""
    values = {path: [plain(key, copies[rank]) for rank in sorted(copies)] for path, copies in leaves.items()}
    if not all(map(all_same, values.values())):
        message = f"the ranks saved different values; give the files of one save{remedy}"
        raise InvalidCheckpointError(message, table=key)
    return nest({path: by_rank[0] for path, by_rank in values.items()})
