"""Refuse a source whose ranks or folders are not of one save, as a kill during an overwrite leaves them."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.foreign.contents import Contents, Copies, ForeignArray, KeyPath, dotted
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.sections import (
    STATE,
    Sections,
    first_copy,
    have_one_layout,
    is_array,
    not_replicas,
    one_array,
    other_rank,
    skip_pattern,
)
from embzarr.format import dtypes

_COUNTER = re.compile(
    r"(.* )?(step|epoch|iter|iteration|update)s?"
    r"( (count|counter|num|number|idx|index|id|completed|done|trained|taken))?"
)
_RANKS_OWN = re.compile(
    r"\b(\w*(loader|sampler|reader|dataset|datamodule|iterator|stream|metric)s?|data|rng|best|ema|local|rank"
    r"|skipped|in|per|this|since)\b"
)
"""Words that mark a count as a rank's position in its data, a result of its own, or the like."""
_IN_NAME = re.compile(r"(?<![a-z])(step|epoch|iter|iteration)s?[-_=]?([0-9]{1,18})", re.IGNORECASE)
_PARAMETERS = ("weight", "bias")
_STATISTICS = ("running_mean", "running_var")
_MOST_SHARDS = 2**14

_Sighting = tuple[str, Any]
"""Who holds a counter, and its value there."""


def is_counter(path: KeyPath) -> bool:
    """Whether the name is that of a count of steps or epochs, which all ranks of one save share."""
    *above, last = (_words(part) for part in dotted(path).split("."))
    if STATE in path[:-2] and last in ("step", "iter"):  # an optimizer's, whatever its parameter is called
        above = above[: path.index(STATE)]
    return bool(_COUNTER.fullmatch(last)) and not _RANKS_OWN.search(" ".join([*above, last]))


def _words(name: str) -> str:
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+", name)).lower()


def refuse_other_steps(name: str, sightings: Iterable[_Sighting], way_out: str = "") -> None:
    (holder, value), *others = sightings
    for other, its_value in others:
        if its_value != value:
            raise InvalidCheckpointError(
                f"this mixes two saves: {name!r} is {value} in {holder} and {its_value} in {other}; "
                f"give the files of one save{way_out}"
            )


class OneSave:
    """Looks at all that `--skip` has not left out, as a table alone cannot show that it is a mixture."""

    def __init__(self, contents: Contents, sections: Sections) -> None:
        self._contents, self._sections = contents, sections
        self._in_optimizers = {path for paths in sections.optimizers.values() for path in paths}
        self._agree = False
        """Whether the ranks agree on something that training changes."""

    def check_ranks(self, options: ImportOptions, report: ImportReport) -> None:
        if not (missing := self._contents.missing_ranks):
            return
        if not (options.tables or options.weights_only):
            raise InvalidCheckpointError(
                f"{missing}, so any values of their own would be lost; give every rank's file, or their "
                "folder, or do without with --weights-only or --table",
                file=self._contents.index_file,
            )
        report.notes.add(self._contents.index_file, f"{missing}, so any values of their own are left out")

    def check_counters(self) -> None:
        contents = self._contents
        self._check_names()
        counters: dict[KeyPath, dict[KeyPath, list[_Sighting]]] = {}
        for path in self._sections.paths:
            below = path[1:] if contents.folders else path
            if is_counter(path) and (sightings := list(self._sightings(path))):
                counters.setdefault(below, {})[path] = sightings
        for below, by_path in counters.items():
            sightings = [each for found in by_path.values() for each in found]
            skips = " ".join(f"--skip {skip_pattern(path)}" for path in by_path)
            refuse_other_steps(dotted(below), sightings, f", or pass {skips} if it may differ within one")
            self._agree |= len(dict(sightings)) > 1
        if contents.rank_files and not self._agree:
            self._check_highest_steps({p: found for each in counters.values() for p, found in each.items()})

    def _check_names(self) -> None:
        found: dict[str, list[_Sighting]] = {}
        for name in [*self._contents.rank_files.values(), *self._contents.folders]:
            for unit, number in dict(_IN_NAME.findall(name)).items():
                found.setdefault(unit.lower(), []).append((f"the name {name}", int(number)))
        for unit, sightings in found.items():
            refuse_other_steps(unit, sightings, ", or rename them if they are")

    def _check_highest_steps(self, counters: dict[KeyPath, list[_Sighting]]) -> None:
        """Ranks that each hold whole tables may have no counter in common."""
        highest: dict[str, tuple[Any, KeyPath]] = {}
        for path in filter(self._in_optimizers.__contains__, counters):
            for holder, step in counters[path]:
                if step > highest.get(holder, (0,))[0]:
                    highest[holder] = step, path
        if highest:
            path = min(highest.values(), key=lambda found: found[0])[1]
            way_out = f", or pass --skip {skip_pattern(path)} if that table began later"
            refuse_other_steps("step", [(holder, step) for holder, (step, _) in highest.items()], way_out)

    def _sightings(self, path: KeyPath) -> Iterator[_Sighting]:
        for rank, copy in self._copies(path).items():
            values = _counts(copy, rank, path) if isinstance(copy, ForeignArray) else [(rank, copy)]
            for writer, value in values:
                # An optimizer never steps on a rank that holds none of its parameter.
                if (
                    type(value) in (int, float)
                    and value == value
                    and (value or path not in self._in_optimizers)
                ):
                    folder = f" of {path[0]}" if self._contents.folders else ""
                    holder = self._contents.rank_files.get(writer, f"rank {writer}'s part{folder}")
                    yield holder, int(value) if value % 1 == 0 else value

    def _copies(self, path: KeyPath) -> Copies:
        with suppress(UnsupportedError, InvalidCheckpointError):  # it raises again, if it is imported
            return self._contents.load(path)
        return {}

    @cached_property
    def differing(self) -> dict[str, int]:
        """The dense tensors on which the ranks differ, each with a rank that differs from the lowest."""
        ranks = {key: other_rank(copies) for key, copies in self._sections.dense.items()}
        return {key: rank for key, rank in ranks.items() if rank is not None}

    def check_parameters(self, trained: Collection[str]) -> None:
        """A state dict does not say which tensors are buffers, which may differ. Names and optimizers do."""
        sections, doubtful = self._sections, None
        if not self._contents.has_rank_copies or self._contents.world_size == 1:
            return
        for path in sections.paths:
            key, name = sections.imported.get(path), dotted(path).rpartition(".")[2]
            is_parameter = key in sections.tables or key in trained or name in _PARAMETERS
            if path in self._in_optimizers or not (is_parameter or key in self.differing):
                continue
            if len(copies := self._copies(path)) < 2 or not is_array(copies):
                continue
            way_out = f", or leave it out with --skip {skip_pattern(path)}"
            if key not in sections.dense:
                one_array(key or dotted(path), copies, way_out)
            elif key in self.differing:
                error = not_replicas(key, copies, self.differing[key], way_out)
                if is_parameter or not have_one_layout(copies):
                    raise error
                is_float = first_copy(copies).dtype in dtypes.FLOATS
                if is_float and name not in _STATISTICS and path[:-1] in sections.models:
                    doubtful = doubtful or error
                continue
            self._agree = True
        if doubtful and self._contents.rank_files and not self._agree:
            raise doubtful


def _counts(array: ForeignArray, rank: int, path: KeyPath) -> list[tuple[int, Any]]:
    """Each with its writer. A fused optimizer keeps a count for each shard."""
    is_per_shard = str(path[-1]).endswith(".iter") and array.size <= _MOST_SHARDS
    if array.size != 1 and not is_per_shard:
        return []
    array.check()
    if not array.tensor_shape:
        return [(rank, array.tolist())]
    parts = ((part.rank, dtypes.to_readable(array.read(part.box), array.dtype)) for part in array.filled)
    return [(writer, value) for writer, values in parts for value in values.ravel().tolist()]
