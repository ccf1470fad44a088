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
    user_ids: npt.NDArray[Any]
    days: npt.NDArray[np.int64]
    """Of each rating, counting from 0 the days that have any."""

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
    return Ratings(
        user,
        item,
        scores.astype(np.float32),
        np.arange(items),
        np.arange(users),
        np.arange(count) * 100 // count,
    )


def read(path: Path) -> Ratings:
    """Lines of user, item and rating, then any time in seconds, separated by `::`, a tab or a comma.

    A header must name the columns in that order.
    """
    data = path.expanduser().read_bytes()
    try:
        text = data.decode(json.detect_encoding(data)).replace("::", "\t")
    except UnicodeDecodeError as error:
        raise ValueError(
            f"{path} is not text in UTF-8 or UTF-16; unpack it, or save it so ({error})"
        ) from None
    rows: list[tuple[str, str, float, int]] = []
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
    user_ids, item_ids, scores, dates = zip(*rows, strict=True)
    (known_users, users), (known_items, items), (_, days) = (
        np.unique(each, return_inverse=True) for each in (user_ids, item_ids, dates)
    )
    return Ratings(users, items, np.array(scores, np.float32), known_items, known_users, days)


def _rating(line: str) -> tuple[str, str, float, int]:
    fields = next(csv.reader([line], delimiter="\t" if "\t" in line else ","))
    user, item, score = (field.strip() for field in fields[:3])
    if not (user and item and math.isfinite(float(score))):
        raise ValueError(line)
    seconds = "".join(fields[3:4]).strip()
    return user, item, float(score), int(seconds) // 86_400 if seconds.isdecimal() else 0
