"""Refuse a source whose files are of different saves."""

import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import Any

from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.foreign.contents import Copies, KeyPath, SourceContents, dotted, skip_argument
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.foreign.importing.sections import STATE, Sections
from embzarr.foreign.tensors import ForeignArray
from embzarr.format import dtypes

_COUNTER = re.compile(
    r"(.* )?(step|epoch|iter|iteration|update)s?"
    r"( (count|counter|num|number|idx|index|id|completed|done|trained|taken))?"
)
_PER_RANK_WORD = re.compile(
    r"\b(\w*(loader|sampler|reader|dataset|datamodule|iterator|stream|metric)s?|data|rng|best|ema|local|rank"
    r"|skipped|in|per|this|since)\b"
)
"""Words that mark a count as a rank's position in its data, a result of its own, or the like."""
_IN_NAME = re.compile(r"(?<![a-z])(step|epoch|iter|iteration)s?[-_=]?([0-9]{1,18})", re.IGNORECASE)
_PARAMETERS = ("weight", "bias")
_STATISTICS = ("running_mean", "running_var")
_MOST_SHARDS = 2**14

_Count = tuple[str, Any]
"""Who holds a counter, and its value there."""


def _is_counter(path: KeyPath) -> bool:
    """Whether the name is that of a count of steps or epochs, which all ranks of one save share."""
    *above, last = (_words(part) for part in dotted(path).split("."))
    if STATE in path[:-2] and last in ("step", "iter"):  # an optimizer's, whatever its parameter is called
        above = above[: path.index(STATE)]
    return bool(_COUNTER.fullmatch(last)) and not _PER_RANK_WORD.search(" ".join([*above, last]))


def _words(name: str) -> str:
    return " ".join(re.findall("[A-Z]?[a-z]+|[A-Z]+", name)).lower()


def _refuse_other_steps(name: str, counts: Iterable[_Count], remedy: str = "") -> None:
    (holder, value), *others = counts
    for other, its_value in others:
        if its_value != value:
            raise InvalidCheckpointError(
                f"this mixes two saves: {name!r} is {value} in {holder} and {its_value} in {other}; "
                f"give the files of one save{remedy}"
            )


class MixtureCheck:
    """Looks at all that `skip=` has not left out, as a table alone cannot show that it is a mixture."""

    def __init__(self, contents: SourceContents, sections: Sections) -> None:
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
                "folder, or do without with weights_only=True or tables=",
                file=self._contents.index_file,
            )
        report.notes.add(self._contents.index_file, f"{missing}, so any values of their own are left out")

    def check_counters(self) -> None:
        contents = self._contents
        self._check_names()
        for name, by_file in contents.metadata.items():
            if _is_counter((name,)):
                _refuse_other_steps(name, by_file.items())
        counters: dict[KeyPath, dict[KeyPath, list[_Count]]] = {}
        for path in self._sections.paths:
            below = path[1:] if contents.folders else path
            if _is_counter(path) and (counts := list(self._counts(path))):
                counters.setdefault(below, {})[path] = counts
        for below, by_path in counters.items():
            counts = [each for found in by_path.values() for each in found]
            remedy = f", or pass {skip_argument(*by_path)} if it may differ within one"
            _refuse_other_steps(dotted(below), counts, remedy)
            self._agree |= len(dict(counts)) > 1
        if contents.rank_files and not self._agree:
            self._check_highest_steps({p: found for each in counters.values() for p, found in each.items()})

    def _check_names(self) -> None:
        found: dict[str, list[_Count]] = {}
        for name in [*self._contents.rank_files.values(), *self._contents.folders]:
            for unit, number in dict(_IN_NAME.findall(name)).items():
                found.setdefault(unit.lower(), []).append((f"the name {name}", int(number)))
        for unit, counts in found.items():
            _refuse_other_steps(unit, counts, ", or rename them if they are")

    def _check_highest_steps(self, counters: dict[KeyPath, list[_Count]]) -> None:
        """Ranks that each hold whole tables may have no counter in common."""
        highest: dict[str, tuple[Any, KeyPath]] = {}
        for path, counts in counters.items():
            if path not in self._in_optimizers:
                continue
            for holder, step in counts:
                if step > highest.get(holder, (0,))[0]:
                    highest[holder] = step, path
        if highest:
            path = min(highest.values(), key=lambda found: found[0])[1]
            remedy = f", or pass {skip_argument(path)} if that table began later"
            _refuse_other_steps("step", [(holder, step) for holder, (step, _) in highest.items()], remedy)

    def _counts(self, path: KeyPath) -> Iterator[_Count]:
        for rank, copy in self._copies(path).items():
            values = _counts_in(copy, rank, path) if isinstance(copy, ForeignArray) else [(rank, copy)]
            for writer, value in values:
                # An optimizer never steps on a rank that holds none of its parameter.
                never_stepped = path in self._in_optimizers and not value
                if type(value) in (int, float) and value == value and not never_stepped:
                    folder = f" of {path[0]}" if self._contents.folders else ""
                    holder = self._contents.rank_files.get(writer, f"rank {writer}'s part{folder}")
                    yield holder, int(value) if value % 1 == 0 else value

    def _copies(self, path: KeyPath) -> Copies:
        with suppress(UnsupportedError, InvalidCheckpointError):  # it raises again, if it is imported
            return self._contents.load(path)
        return Copies()

    def check_parameters(self, trained: Collection[str]) -> None:
        """A state dict does not say which tensors are buffers, which may differ. Names and optimizers do."""
        sections = self._sections
        if not self._contents.has_rank_copies or self._contents.world_size == 1:
            return
        may_be_parameters = []
        for path in sections.paths:
            key, name = sections.imported.get(path, dotted(path)), dotted(path).rpartition(".")[2]
            is_imported = path in sections.imported
            is_parameter = name in _PARAMETERS or (is_imported and (key in sections.tables or key in trained))
            is_dense = is_imported and key in sections.dense
            if path in self._in_optimizers or not (is_parameter or is_dense):
                continue
            copies = sections.dense[key] if is_dense else self._copies(path)
            if len(copies) < 2 or not copies.is_array:
                continue
            remedy = f", or leave it out with {skip_argument(path)}"
            is_float = copies.first.dtype in dtypes.FLOATS
            if is_parameter or len({(copy.tensor_shape, copy.dtype) for copy in copies.values()}) > 1:
                copies.replica(key, remedy)
                self._agree = True
            elif is_float and name not in _STATISTICS and path[:-1] in sections.models:
                may_be_parameters.append((copies, key, remedy))
        if self._contents.rank_files and not self._agree:
            for copies, key, remedy in may_be_parameters:
                copies.replica(key, remedy)


def _counts_in(array: ForeignArray, rank: int, path: KeyPath) -> list[tuple[int, Any]]:
    """Each with its writer. A fused optimizer keeps a count for each shard."""
    is_per_shard = str(path[-1]).endswith(".iter") and array.size <= _MOST_SHARDS
    if array.size != 1 and not is_per_shard:
        return []
    array.check()
    if not array.tensor_shape:
        return [(rank, array.tolist())]
    parts = ((part.rank, dtypes.to_readable(array.read(part.box), array.dtype)) for part in array.filled)
    return [(writer, value) for writer, values in parts for value in values.ravel().tolist()]
