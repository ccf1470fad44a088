"""Scan every table and dense entry into one report of strict JSON."""

from collections.abc import Iterator

from embzarr.checkpoint.indexing import Array
from embzarr.checkpoint.reader import Checkpoint, Dense, Table
from embzarr.errors import UnsupportedError
from embzarr.format import tagged
from embzarr.format.documents import Json
from embzarr.parallel import Meter, Progress
from embzarr.tools.statistics.scan import Scan
from embzarr.tools.statistics.untouched import find_witness


def gather(checkpoint: Checkpoint, progress: Progress | None = None) -> Json:
    """Damage is an error. An entry that needs a newer release is only marked as unsupported."""
    tables, dense = list(checkpoint.tables.values()), list(checkpoint.dense.values())
    entries: list[Table | Dense] = [*tables, *dense]
    total, unsupported = 0, {}
    for entry in entries:
        try:
            total += _values(entry).nbytes + sum(slot.nbytes for slot in _slots(entry).values())
        except UnsupportedError as error:
            unsupported[entry.key] = error.message
    meter = Meter(progress, total)

    def examine(entry: Table | Dense) -> Json:
        facts = {
            "key": entry.key,
            "name": entry._listing.name,
            "shape": list(entry.shape),
            "dtype": entry.dtype,
        }
        if entry.key in unsupported:
            return facts | {"unsupported": unsupported[entry.key]}
        return facts | (_table(entry, meter) if isinstance(entry, Table) else _dense(entry, meter))

    return {
        "path": checkpoint.path,
        "step": checkpoint.step,
        "metadata": tagged.encode(checkpoint.metadata, "metadata"),
        "tables": [examine(table) for table in tables],
        "dense": [examine(entry) for entry in dense],
    }


def _values(entry: Table | Dense) -> Array:
    return entry.weight if isinstance(entry, Table) else entry.value


def _slots(entry: Table | Dense) -> dict[str, Array]:
    return dict(entry.optimizer.state) if entry.optimizer else {}


def _scanned(array: Array, meter: Meter, *, norms: bool = False, zero_rows: bool = False) -> Scan:
    scan = Scan(array, norms=norms, zero_rows=zero_rows)
    scan.run(meter)
    for reader in array._readers:
        reader._maps.clear()  # kept for every array, these would add up to 0.1% of the checkpoint
    return scan


def _dense(entry: Dense, meter: Meter) -> Json:
    return {
        "values": _scanned(entry.value, meter).to_json(),
        "slots": {name: _scanned(slot, meter).to_json() for name, slot in _slots(entry).items()},
    }


def _table(table: Table, meter: Meter) -> Json:
    witness = find_witness(table._entry.optimizer)
    weight = _scanned(table.weight, meter, norms=True)
    slots = {name: _scanned(s, meter, zero_rows=name == witness.slot) for name, s in _slots(table).items()}
    return {
        "bits": table._entry.bits,
        "row_space": table.row_space,
        "optimizer": table.optimizer and table.optimizer.kind,
        "values": weight.to_json(),
        "slots": {name: scan.to_json() for name, scan in slots.items()},
        "norms": weight.norms.to_json(),
        "untouched_rows": slots[witness.slot].zero_rows.to_json() if witness.slot else None,
        "untouched_unknown": witness.why_none,
    }


def faulty_arrays(entry: Json) -> Iterator[tuple[str, Json]]:
    """The arrays of a report's entry that hold a NaN or an infinity, each with a label."""
    if "unsupported" not in entry:
        own = ("weight" if "norms" in entry else "value", entry["values"])
        arrays = [own, *((f"slot {name}", found) for name, found in entry["slots"].items())]
        yield from ((label, found) for label, found in arrays if found["nan"] or found["inf"])
