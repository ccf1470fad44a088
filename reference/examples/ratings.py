"""Ratings for the demo: read from a file, or generated. Needs only NumPy."""

import csv
import io
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

_COLUMN_NAMES = (
    "(user|customer|reviewer)(id)?|uid",
    "(item|movie|film|product|book)(id)?|iid|isbn|asin",
    "[a-z]*rating|ratings|score|stars",
)


class Ratings(NamedTuple):
    users: npt.NDArray[np.int64]
    """Row numbers, as are `items`."""
    items: npt.NDArray[np.int64]
    scores: npt.NDArray[np.float32]
    item_ids: npt.NDArray[Any]
    """Each item row's id in the source."""


def generate(count: int = 100_000, users: int = 2_000, items: int = 1_000) -> Ratings:
    random = np.random.default_rng(0)
    tastes, traits = random.normal(size=(users, 4)), random.normal(size=(items, 4))
    quality = random.normal(size=items)
    user, item = random.integers(users, size=count), random.zipf(1.2, size=count) % items
    scores = (
        6 + quality[item] + 0.5 * (tastes[user] * traits[item]).sum(axis=1) + random.normal(0, 0.5, count)
    )
    return Ratings(user, item, scores.astype(np.float32), np.arange(items))


def read(path: Path) -> Ratings:
    """Lines of user, item and rating, then anything, separated by `::`, a tab, a semicolon or a comma.

    Under a header, the columns may come in any order.
    """
    rows: list[tuple[str, str, float]] = []
    columns: list[int] | None = [0, 1, 2]
    for number, fields in _lines(path):
        place = f"{path}, line {number}"
        if not rows and not any(map(_is_number, fields)):
            if sum(map(bool, fields)) >= 3:  # a header, where a shorter line is a title
                columns, header = _named_columns(fields), f"{place}: the header {str(fields)[:200]}"
            continue
        if columns is None:
            raise ValueError(f"{header} does not say which columns to read; name them user, item and rating")
        user, item, score = (fields[column] if column < len(fields) else "" for column in columns)
        if not (user and item and _is_number(score)):
            raise ValueError(f"{place}: expected user, item and rating, found {str(fields)[:200]}")
        rows.append((user, item, float(score.replace(",", "."))))
    if not rows:
        separators = "'::', a tab, a semicolon or a comma"
        raise ValueError(f"{path} holds no lines of user, item and rating, separated by {separators}")
    user_ids, item_ids, scores = zip(*rows, strict=True)
    known_items, items = np.unique(item_ids, return_inverse=True)
    return Ratings(
        np.unique(user_ids, return_inverse=True)[1], items, np.array(scores, np.float32), known_items
    )


def _lines(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The number and the fields of each line that is not blank."""
    data = path.expanduser().read_bytes()
    text = data.decode("utf-16" if data[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig", "replace")
    if "\0" in text:
        raise ValueError(f"{path} is not text; unpack it, or save it as CSV")
    text = text.replace("::", "\t")
    first_lines = text.splitlines()[:50]
    separator = max("\t;,", key=lambda mark: sum(line.count(mark) >= 2 for line in first_lines))
    # A line at a time, so that a stray quote cannot swallow the lines below it.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        try:
            fields = [field.strip() for field in next(csv.reader([line], delimiter=separator))]
        except csv.Error as error:
            raise ValueError(f"{path}, line {number}: {error}") from None
        if any(fields):
            yield number, fields


def _is_number(field: str) -> bool:
    try:
        return math.isfinite(float(field.replace(",", ".")))
    except ValueError:
        return False


def _named_columns(header: list[str]) -> list[int] | None:
    names = [re.sub("[^a-z]", "", field.lower()) for field in header]
    found = [[i for i, name in enumerate(names) if re.fullmatch(wanted, name)] for wanted in _COLUMN_NAMES]
    return [places[0] for places in found] if all(len(places) == 1 for places in found) else None
