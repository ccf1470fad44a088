"""What `embzarr.open` returns. Each manifest is read when something first needs it."""

from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Executor
from datetime import datetime
from functools import cached_property, partial
from typing import Any, cast

import numpy as np

from embzarr.array.source import InMemory, check_whole_rows
from embzarr.checkpoint.batches import table_stream
from embzarr.checkpoint.indexing import Array, Ids, SavedTensor, rows_named
from embzarr.checkpoint.pairing import Catalog, catalog_of
from embzarr.checkpoint.state import RankValues, StoredState, as_numpy
from embzarr.checkpoint.tree import StoredEntry, Tree, open_with_hints
from embzarr.display import as_html
from embzarr.errors import CheckpointError, UsageError, printable
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import COLUMNS, DENSE, QUANTIZED, TABLES, Sharding, TableEntry
from embzarr.format.names import is_extra_state
from embzarr.format.optimizer import OptimizerRecord
from embzarr.format.root import Listing, Origin, RunRecord
from embzarr.format.run import LostRows
from embzarr.format.state import MODEL, TENSOR, Path
from embzarr.format.tagged import Tagged
from embzarr.messages import import_extra
from embzarr.parallel import Progress
from embzarr.rows.given_ids import as_ids
from embzarr.rows.neighbours import Neighbours, as_vectors, search
from embzarr.rows.space import RowIds, RowNumbers
from embzarr.storage import Location, open_store
from embzarr.workers import Workers


def open(path: Location) -> "Checkpoint":
    """Open a committed checkpoint for reading."""
    return Checkpoint(open_with_hints(open_store(path)))


class Checkpoint:
    """An open checkpoint. Its manifests and values are read, and checked, when they are first needed."""

    def __init__(self, tree: Tree) -> None:
        self._tree = tree
        self.path = tree.store.location
        """Its location, with any links followed."""
        self.version = tree.root.version
        """The version of its format, such as "1.2"."""
        self.save_id = tree.root.save_id
        """Different for every save."""

    @cached_property
    def _run(self) -> RunRecord:
        return self._tree.run()

    @property
    def step(self) -> int | None:
        """The step that the save was given."""
        return self._run.step

    @property
    def metadata(self) -> Mapping[Any, Any]:
        """The metadata that the save was given."""
        return self._run.metadata

    @property
    def extra_state(self) -> Mapping[str, Any]:
        """What the modules' `get_extra_state()` returned, by key. Where ranks differ, it is rank 0's."""
        values = {}
        if MODEL in self._state.manifest.values:
            values = self._state.value(MODEL)
        if MODEL in self._state.manifest.rank_values:
            values |= self._state.rank_value(MODEL, 0)
        extra_state = {key: value for key, value in values.items() if is_extra_state(key)}
        return {**extra_state, **self._run.extra_state}

    @property
    def created(self) -> datetime | None:
        """When the save was committed. None in format 1.0."""
        return self._run.origin.created if self._run.origin else None

    @property
    def writer(self) -> str | None:
        """The name and version of the program that wrote it. None in format 1.0."""
        return self._run.origin.writer if self._run.origin else None

    @property
    def source(self) -> Origin | None:
        """The checkpoint that this one was made from, and the `operation` that was done to it.

        It has a `save_id`, `created`, `writer`, and the `sha256` of its root.
        """
        return self._run.source

    @property
    def lost(self) -> Sequence[LostRows]:
        """What a salvage could not recover: for each `key` and `part`, the `rows`."""
        return self._run.lost

    @property
    def base(self) -> str | None:
        """For a delta, the location of the checkpoint that it needs."""
        return self._tree.store.relative(self._run.base.path).location if self._run.base else None

    @cached_property
    def _state(self) -> StoredState:
        return StoredState(self._tree)

    @cached_property
    def state(self) -> Mapping[str, Any]:
        """The `state_dict()` of each object in a save's `state=`. Its tensors are lazy `Array`s."""
        return Catalog("state object", self._state.manifest.values, partial(_open_state, self._state))

    @cached_property
    def rank_state(self) -> Mapping[str, Sequence[Any]]:
        """Every rank's `state_dict()` of each object in `rank_state=`. Its tensors are NumPy arrays."""
        return Catalog("rank state", self._state.manifest.rank_values, partial(RankValues, self._state))

    @cached_property
    def tables(self) -> Mapping[str, "Table"]:
        """By key. Lookups also accept a unique short name."""
        return self._catalog("table", TABLES, Table)

    @cached_property
    def dense(self) -> Mapping[str, "Dense"]:
        """Every other parameter and buffer, by key."""
        return self._catalog("dense entry", DENSE, Dense)

    def _catalog(self, what: str, section: str, kind: type["_PublicEntry"]) -> Catalog[Any]:
        listings = {listing.key: listing for listing in self._tree.index(section)}
        return catalog_of(what, listings.values(), partial(_open_entry, kind, self._tree, listings))

    def __repr__(self) -> str:
        return f"<embzarr.Checkpoint {self.path!r}, format {self.version}>"

    def _repr_html_(self) -> str:
        try:
            facts = [f"format {self.version}"]
            if self.step is not None:
                facts.append(f"step {self.step:,}")
            facts += [f"dense entries: {len(self.dense):,}", f"tables: {len(self.tables):,}"]
            lines = [", ".join(facts), *(f"{name}: {value!r:.200}" for name, value in self.metadata.items())]
            header = ["table", "rows", "dim", "type", "sharding", "optimizer", "ids"]
            return as_html(self.path, lines, header, map(self._table_cells, self.tables))
        except CheckpointError as error:
            return as_html(self.path, [str(error)])

    def _table_cells(self, key: str) -> list[object]:
        try:
            table = self.tables[key]
            return [key, *(f"{length:,}" for length in table.shape), *table._facts()]
        except CheckpointError as error:
            return [key, error.message]


def _open_entry(
    kind: type["_PublicEntry"], tree: Tree, listings: Mapping[str, Listing], key: str
) -> "_PublicEntry":
    listings[key].check_supported()
    return kind(tree, listings[key])


def _open_state(state: StoredState, name: str) -> Any:
    def lazy(array: Tagged, stored: StoredEntry, _: object) -> Array | None:
        if array.tag != TENSOR:
            return None
        return SavedTensor(
            stored.values(), stored.value_readers(), stored.entry.shape, array, stored.entry.follows
        )

    def held(array: Tagged, values: NDArray, dtype: str, path: Path) -> Any:
        if array.tag != TENSOR:
            return as_numpy(array, values, dtype, path)
        return SavedTensor(InMemory(values, dtype), [], values.shape, array)

    return state.value(name, held, lazy)


class _PublicEntry:
    def __init__(self, tree: Tree, listing: Listing) -> None:
        self._tree, self._listing = tree, listing
        self.key = listing.key
        """Its key in the unsharded model's state dict."""
        self.aliases = listing.aliases
        """Other keys of the same, tied, values."""
        self.shape = listing.shape
        """Of the whole, unsharded values."""
        self.dtype = listing.dtype
        """The name of the logical type, such as "float32" or "bfloat16"."""

    @cached_property
    def _stored(self) -> StoredEntry:
        return self._tree.entry(self._listing)

    def __embzarr_entry__(self) -> StoredEntry:
        return self._stored

    @cached_property
    def optimizer(self) -> "Optimizer | None":
        """Its `kind`, `step`, `hyperparameters` and `state`, or None if no optimizer was saved."""
        record = self._stored.entry.optimizer
        return Optimizer(self._stored, record) if record else None

    @property
    def follows(self) -> str | None:
        """The key of the table whose ids its first axis follows, or None."""
        return self._stored.entry.follows

    def _values(self) -> Array:
        stored, entry = self._stored, self._stored.entry
        label = f"weight ({entry.bits}-bit)" if entry.bits else entry.value_path
        return Array(stored.values(), stored.value_readers(), label, self.shape)

    def __repr__(self) -> str:
        return f"<embzarr.{type(self).__name__} {self.key!r}: {self.shape} {self.dtype}>"


class Table(_PublicEntry):
    """An embedding table: its `weight`, its `optimizer`, and how it was sharded."""

    @property
    def _entry(self) -> TableEntry:
        return cast(TableEntry, self._stored.entry)

    @property
    def name(self) -> str:
        """The short name, such as "user"."""
        return self._listing.name

    @property
    def features(self) -> tuple[str, ...]:
        """The input features that look this table up."""
        return self._entry.features

    @property
    def pooling(self) -> str | None:
        """Such as "sum" or "mean", or None."""
        return self._entry.pooling

    @property
    def sharding(self) -> Sharding:
        """The `type`, `world_size` and `shards` that it was saved under. Reads do not depend on them."""
        return self._entry.sharding

    @property
    def encoding(self) -> str:
        """Either "plain", or "rowwise_quantized"."""
        return QUANTIZED if self._entry.bits else "plain"

    @property
    def row_space(self) -> str:
        """Either "index", or "slot" for a managed-collision table, whose id map assigns its rows."""
        return self._entry.row_space.name

    @cached_property
    def weight(self) -> Array:
        """The values, which are read when they are indexed."""
        return self._values()

    def __getitem__(self, index: Any) -> Any:
        """Indexes `weight`, so a number is always a row and never an id."""
        return self.weight[index]

    def __len__(self) -> int:
        return self.shape[0]

    def __bool__(self) -> bool:
        """True even with no rows, so that `if table := tables.get(name)` means what it says."""
        return True

    def __iter__(self) -> Iterator[Any]:
        return iter(self.weight)

    @cached_property
    def _row_ids(self) -> RowIds | None:
        return self._stored.row_ids()

    @property
    def ids(self) -> Ids | None:
        """The id of each row, masked where a row is spare or an empty slot. None if the table has no ids."""
        return Ids(self._row_ids, self._stored) if self._row_ids else None

    @cached_property
    def columns(self) -> Mapping[str, Array]:
        """By name, further arrays with a value for each row, such as how often its id was seen."""
        return Catalog("column", self._entry.columns, partial(_open_column, self._stored))

    def rows_of(self, ids: Any, *, missing: int | None = None, hashed: bool = False) -> NDArray:
        """The row that holds each id, for indexing `weight` and the optimizer's state.

        An id that has no row gives `missing`, or is an error if that is None. Where the model hashes ids
        before it maps them (`hashes_input`), apply that function yourself and pass `hashed=True`. In a table
        that has no ids, an id is its row.
        """
        self._check_hashing(hashed)
        if missing is not None and not isinstance(missing, int | np.integer):
            raise UsageError(f"missing must be an integer, such as -1, or None, not {missing!r:.80}")
        wanted = as_ids(ids, self.key)
        if self._row_ids:
            return self._row_ids.rows_of(wanted, missing)
        if wanted.dtype == object:
            raise UsageError("the table was saved with no ids, so ids must be integers: rows", table=self.key)
        if missing is None:
            return rows_named(wanted, self.shape[0], self.key)
        return RowNumbers(self.shape[0], self.key).rows_of(wanted, missing)

    def nearest(
        self,
        vectors: Any = None,
        k: int = 10,
        metric: str = "cosine",
        *,
        ids: Any = None,
        rows: Any = None,
        hashed: bool = False,
        executor: Executor | None = None,
        progress: Progress | None = None,
    ) -> Neighbours:
        """The exact `k` nearest rows to one or many `vectors`, `ids` or `rows`, from one pass over the table.

        `metric` is "cosine", "dot" or "euclidean". A row is not its own neighbour. Spare rows, empty slots
        and rows that are not finite are left out, and of rows that tie the first comes first. `hashed` is as
        for `rows_of`.
        """
        if sum(each is not None for each in (vectors, ids, rows)) != 1:
            raise UsageError("give just one of vectors, ids= and rows=", table=self.key)
        source = self._stored.values()
        check_whole_rows(source, "a search", self.key)
        if not source.width:
            raise UsageError("rows of no values cannot be near anything", table=self.key)
        queries = None if vectors is None else as_vectors(vectors, source.width, self.key)
        if vectors is not None and queries is None:  # ids were given in the place of vectors
            ids = vectors
        if ids is not None:
            rows = self.rows_of(ids, hashed=hashed)
        elif rows is not None:
            rows = RowNumbers(self.shape[0], self.key).checked(as_ids(rows, self.key))
        if rows is not None:
            queries = self.weight[rows].astype(np.float64)
        assert queries is not None
        row_ids = self._row_ids or RowNumbers(self.shape[0], self.key)
        workers = Workers(executor, progress, source.whole.volume * source.itemsize)
        return search(source, row_ids, queries, rows, k, metric, workers)

    def __arrow_c_stream__(self, requested_schema: object = None) -> object:
        """`id`, `weight` and the `columns` of the rows that have an id. Each call starts from the first."""
        return table_stream(self._stored).__arrow_c_stream__(requested_schema)

    def _check_hashing(self, hashed: bool) -> None:
        hashes_input = self._entry.row_space.hashes_input
        if hashes_input and not hashed:
            message = "the id map holds ids after the model's own hash function (hashes_input)"
            raise UsageError(f"{message}; apply it to the ids, and pass hashed=True", table=self.key)
        if hashed and not hashes_input:
            raise UsageError(
                "the table does not hash its ids (no hashes_input); give raw ids", table=self.key
            )

    def to_xarray(self) -> Any:
        """A lazy xarray Dataset of `weight`, the optimizer's slots and the `columns`, backed by Dask."""
        variables: dict[str, Any] = {"weight": (("row", "col"), self.weight.to_dask())}
        if (record := self._entry.optimizer) and self.optimizer:
            for name, slot in self.optimizer.state.items():
                fixed = self._entry.arrays[record.slot_path(name)].dimensions
                dimensions: Any = fixed or tuple(f"{name}_axis_{axis}" for axis in range(slot.ndim))
                taken = name in ("weight", "row", "col")
                variables[f"optimizer/{name}" if taken else name] = (dimensions, slot.to_dask())
        for name, column in self.columns.items():
            taken = name in (*variables, "row", "col")
            variables[COLUMNS + name if taken else name] = (("row",), column.to_dask())
        xarray = import_extra("xarray", "dask", "an xarray view")
        return xarray.Dataset(variables, attrs={"key": self.key, "row_space": self.row_space})

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return self.weight.__array__(dtype, copy)

    def _facts(self) -> list[str | None]:
        """Its type, sharding, optimizer and ids."""
        entry = self._entry
        ids = entry.row_space.summary(self.shape[0])
        kind = entry.optimizer.kind if entry.optimizer else None
        return [f"{entry.bits}-bit" if entry.bits else self.dtype, entry.sharding.type, kind, ids]

    def __repr__(self) -> str:
        try:
            facts = printable(", ".join(filter(None, self._facts())), keep="")
            return f"<embzarr.Table {self.key!r}: {self.shape} {facts}>"
        except CheckpointError:  # a repr must work in the very debugger that looks into the damage
            return super().__repr__()

    def _repr_html_(self) -> str:
        try:
            facts = ", ".join([f"{self.shape[0]:,} x {self.shape[1]:,}", *filter(None, self._facts())])
            corner = self.weight[:5, :8]
            header = ["row", *map(str, range(corner.shape[1]))]
            if corner.shape[1] < self.shape[1]:
                header.append("…")
            rows: list[list[Any]] = [
                [row, *(f"{value:.4g}" for value in values)] for row, values in enumerate(corner.tolist())
            ]
            # To name the first rows of a sorted id map would take a pass over its shard.
            if self.ids is not None and self._entry.ids:
                header.insert(1, "id")
                for cells, raw_id in zip(rows, self.ids[:5].tolist(), strict=True):
                    cells.insert(1, raw_id)
            return as_html(self.key, [facts], header, rows)
        except CheckpointError as error:
            return as_html(self.key, [str(error)])


class Dense(_PublicEntry):
    """A parameter or buffer that is not a table. Indexing it indexes its value."""

    @cached_property
    def value(self) -> Array:
        """The values, which are read when they are indexed."""
        return self._values()

    def __getitem__(self, index: Any) -> Any:
        return self.value[index]

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NDArray:
        return self.value.__array__(dtype, copy)


class Optimizer:
    """The canonical optimizer record of a table or dense parameter."""

    def __init__(self, stored: StoredEntry, record: OptimizerRecord) -> None:
        self.kind = record.kind
        """Such as "adagrad" or "adam"."""
        self.step = record.step
        """How many updates it has made, or None if that was not recorded."""
        self.hyperparameters: Mapping[str, Any] = record.hyperparameters
        """Such as "lr" and "eps"."""
        self.state: Mapping[str, Array] = Catalog("slot", record.slots, partial(_open_slot, stored))
        """Each array of its state, by the name of its slot."""
        self.fused = record.fused
        """Whether an update touches only the rows in the batch, or None if that was not recorded."""
        self.values: Mapping[str, Any] = record.values
        """Its state that is not an array."""
        self._stored = stored
        self.column_bounds = {name: s.column_bounds for name, s in record.slots.items() if s.column_bounds}
        """For each row-wise slot of k columns, the k + 1 table columns at which its blocks start and end."""

    def __embzarr_entry__(self) -> StoredEntry:
        return self._stored

    def __repr__(self) -> str:
        lr = self.hyperparameters.get("lr")
        kind = printable(self.kind, keep="")
        return f"<embzarr.Optimizer {kind}: lr {lr!r}, step {self.step}, slots {list(self.state)}>"


def _open_column(stored: StoredEntry, name: str) -> Array:
    return _open_array(stored, COLUMNS + name, name)


def _open_array(stored: StoredEntry, path: str, label: str) -> Array:
    return Array(stored.array(path), stored.readers_of(path), label, stored.entry.arrays[path].shape)


def _open_slot(stored: StoredEntry, name: str) -> Array:
    assert stored.entry.optimizer
    return _open_array(stored, stored.entry.optimizer.slot_path(name), name)
