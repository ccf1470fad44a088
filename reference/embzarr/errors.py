"""Every error and warning that embzarr raises."""

from collections.abc import Iterable
from typing import TypeVar


def printable(text: str, keep: str = "\n") -> str:
    """Spell out control characters as `repr` does, but for those in `keep`.

    Names, ids and paths come from files, and must not reach a terminal as commands to it.
    """
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else repr(c)[1:-1] for c in text)


class CheckpointError(Exception):
    """The base of every error. Each attribute is None where it does not apply."""

    def __init__(
        self,
        message: str,
        *,
        rule: str | None = None,
        table: str | None = None,
        file: str | None = None,
        rows: tuple[int, int] | None = None,
        json_path: str | None = None,
    ) -> None:
        super().__init__(message)
        self.message = message
        """What is wrong, without the place."""
        self.rule = None if rule is None else str(rule)
        """The id of the broken rule in SPEC.md."""
        self.table = table
        """The key of the table or dense entry."""
        self.file = file
        """The file, relative to the checkpoint."""
        self.rows = rows
        """The first row of the entry that is affected, and the row after the last."""
        self.json_path = json_path
        """The place within a manifest."""
        self.checkpoint: str | None = None
        """The checkpoint that holds the file."""
        self.related: tuple[CheckpointError, ...] = ()
        """Further problems that the same check found."""

    def __str__(self) -> str:
        place = [self.file] if self.file else []
        if self.json_path:
            place.append(f"at {self.json_path}")
        if self.table:
            place.append(f"of {self.table!r}" if place else repr(self.table))
        if self.rows and self.rows[0] < self.rows[1]:
            place.append(f"(rows {self.rows[0]} to {self.rows[1] - 1})")
        text = f"{printable(' '.join(place), keep='')}: {self.message}" if place else self.message
        return printable(f"{text} [{self.rule}]" if self.rule else text)


class InvalidCheckpointError(CheckpointError):
    """The path holds no checkpoint, or one that breaks a rule of the format."""


class UnsupportedError(CheckpointError):
    """The checkpoint or model may be fine, but this release cannot handle it."""


class MismatchError(CheckpointError):
    """The checkpoint does not fit the model. The model has not been changed."""


class StorageError(CheckpointError):
    """The file system or object store failed, or the destination is taken."""


class UsageError(CheckpointError, ValueError):
    """An argument is wrong."""


class OutOfRangeError(UsageError, IndexError):
    """An id or index does not fit the array."""


class UnknownNameError(UsageError, KeyError):
    """No single table, dense entry or slot has this name."""


class CheckpointWarning(UserWarning):
    """The call succeeded, but training may not go on exactly as it would have."""


Error = TypeVar("Error", bound=CheckpointError)


def locate(
    error: Error, *, file: str | None = None, table: str | None = None, checkpoint: str | None = None
) -> Error:
    """Add what an outer layer knows, without overriding an inner one."""
    errors: list[CheckpointError] = [error, *error.related]
    for each in errors:
        each.file = each.file or file
        each.table = each.table or table
        each.checkpoint = each.checkpoint or checkpoint
    return error


def with_rows(error: Error, rows: tuple[int, int]) -> Error:
    """A copy that names other rows. With Dask imported, `copy.copy` would share the error's attributes."""
    result = type(error)(error.message)
    vars(result).update(vars(error), rows=rows)
    return result


def raise_first(problems: Iterable[CheckpointError]) -> None:
    """Raise the first problem, if any, carrying the rest along so that `verify` can list them."""
    found = list(problems)
    if found:
        found[0].related = tuple(found[1:])
        raise found[0]
