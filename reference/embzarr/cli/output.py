"""Text for terminals."""

import json
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from enum import IntEnum

from embzarr import errors
from embzarr.errors import CheckpointError, InvalidCheckpointError, StorageError, UnsupportedError, UsageError
from embzarr.format.optimizer import OptimizerRecord
from embzarr.messages import Note
from embzarr.parallel import Progress
from embzarr.storage import open_store


class Exit(IntEnum):
    FINE = 0
    INVALID = 1
    USAGE = 2
    UNSUPPORTED = 3


def printable(text: str, keep: str = "\n") -> str:
    """With control characters spelled out, and those that the output's encoding lacks."""
    encoding = sys.stdout.encoding or "ascii"
    return errors.printable(text, keep).encode(encoding, "backslashreplace").decode(encoding)


def print_line(text: str) -> None:
    print(printable(text, keep=""))


def print_notes(notes: Iterable[Note]) -> None:
    for note in notes:
        print(printable(f"embzarr: {note.key}: {note.text}", keep=""), file=sys.stderr)


def notes_json(notes: Iterable[Note]) -> list[dict[str, str]]:
    return [{"key": note.key, "message": note.text} for note in notes]


def shown_location(given: str) -> str:
    """A path as it was given, and a URL as its store shows it, which is without secrets."""
    return open_store(given).location if "://" in given else given


def print_json(document: object) -> None:
    print(json.dumps(document, allow_nan=False))


def exit_status(error: CheckpointError) -> Exit:
    if isinstance(error, UnsupportedError):
        return Exit.UNSUPPORTED
    return Exit.USAGE if isinstance(error, UsageError) else Exit.INVALID


def error_json(error: CheckpointError) -> dict[str, object]:
    kinds = {
        InvalidCheckpointError: "invalid",
        UnsupportedError: "unsupported",
        UsageError: "usage",
        StorageError: "storage",
    }
    kind = next((name for base, name in kinds.items() if isinstance(error, base)), "other")
    fields = ("rule", "message", "checkpoint", "file", "json_path", "table", "rows")
    return {"kind": kind} | {name: getattr(error, name) for name in fields}


def print_table(header: Sequence[str], rows: Sequence[Sequence[object]], right: Sequence[str] = ()) -> None:
    """`right` names the columns to align on the right."""
    cells = [list(header), *([printable("-" if v is None else str(v), keep="") for v in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        aligned = zip(header, row, widths, strict=True)
        print("  ".join(c.rjust(w) if name in right else c.ljust(w) for name, c, w in aligned).rstrip())


def optimizer_cells(record: OptimizerRecord | None) -> list[object]:
    return [record.kind, record.hyperparameters.get("lr"), record.step] if record else [None, None, None]


@contextmanager
def progress_bar(label: str) -> Iterator[Progress | None]:
    """On standard error, if that is a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(
        desc=label, unit="B", unit_scale=True, unit_divisor=1024, leave=False, dynamic_ncols=True
    ) as bar:

        def show(done: int, total: int) -> None:
            bar.total = total or None
            bar.update(done - bar.n)

        yield show
