"""Ratings for the demo: read from a file, or generated. Needs only NumPy."""

import csv
import io
import json
import math
import re
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import numpy.typing as npt

_HEADER = re.compile(r'[" ]*user[^,\t\d]*[,\t][" ]*(item|movie)[^,\t\d]*[,\t][" ]*rating', re.IGNORECASE)


class Ratings(NamedTuple):
    users: npt.NDArray[np.int64]
    """Row numbers, as are `items`."""
    items: npt.NDArray[np.int64]
    scores: npt.NDArray[np.float32]
    item_ids: npt.NDArray[Any]
    """Each item row's id in the source."""

    def write(self, folder: Path) -> None:
        """Where `train.py` finds them."""
        np.savez(
            folder / "ratings.npz", users=self.users, items=self.items, scores=self.scores, ids=self.item_ids
        )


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
    """Lines of user, item and rating, then anything, separated by `::`, a tab or a comma.

    A header must name the columns in that order.
    """
    data = path.expanduser().read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).replace("::", "\t")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not text in UTF-8 or UTF-16; unpack it, or save it so ({error})"
        ) from None
    rows: list[tuple[str, str, float]] = []
    # A line at a time, so that a stray quote cannot swallow the lines below it.
    for number, line in enumerate(io.StringIO(text, newline=None), 1):
        if not line.strip() or (not rows and _HEADER.match(line)):
            continue
        try:
            rows.append(_rating(line))
        except (ValueError, csv.Error):
            expected = "user, item and rating, in that order, separated by '::', a tab or a comma"
            raise ValueError(f"{path}, line {number}: expected {expected}; found {line[:80]!r}") from None
    if not rows:
        raise ValueError(f"{path} holds no lines of user, item and rating")
    user_ids, item_ids, scores = zip(*rows, strict=True)
    known_items, items = np.unique(item_ids, return_inverse=True)
    return Ratings(
        np.unique(user_ids, return_inverse=True)[1], items, np.array(scores, np.float32), known_items
    )


def _rating(line: str) -> tuple[str, str, float]:
    fields = next(csv.reader([line], delimiter="\t" if "\t" in line else ","))
    user, item, score = (field.strip() for field in fields[:3])
    if not (user and item and math.isfinite(float(score))):
        raise ValueError(line)
    return user, item, float(score)
