"""The options of an import, and its report of what it did, assumed and left out."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from numbers import Real

from embzarr.array.codecs import check_compression
from embzarr.errors import UsageError
from embzarr.foreign.contents import Notes
from embzarr.format.entries import Entry
from embzarr.format.optimizer import KINDS
from embzarr.format.root import check_step
from embzarr.storage import Location


@dataclass(frozen=True)
class ImportOptions:
    """The arguments of `import_checkpoint`, checked."""

    optimizer: str | None
    lr: float | None
    step: int | None
    weights_only: bool
    tables: Sequence[str]
    name: str | None
    skip: Sequence[str]
    ids: str | None
    compression: str | None
    as_tables: Sequence[str]
    ids_file: Location | None

    def __post_init__(self) -> None:
        self._check_types()
        check_step(self.step, "step=")
        check_compression(self.compression)
        if self.optimizer is not None and self.optimizer not in KINDS:
            raise UsageError(f"optimizer= must be one of {', '.join(KINDS)}, not {self.optimizer!r}")
        if self.lr is not None and not (math.isfinite(self.lr) and self.lr >= 0):
            raise UsageError(f"lr= must be finite and not negative, not {self.lr}")
        if self.weights_only and (self.optimizer or self.lr is not None):
            raise UsageError("weights_only=True imports no optimizer, so leave out optimizer= and lr=")
        if self.tables and self.as_tables:
            raise UsageError("tables= imports nothing else, and as_tables= keeps the rest; pass only one")
        if self.ids and self.ids_file is not None:
            raise UsageError("ids= and ids_file= both give the ids; pass only one")
        if self.name == "":
            raise UsageError("name= must not be empty")

    def _check_types(self) -> None:
        """Python's values are taken as they are, and never as text to be parsed."""
        for name, value in {"optimizer": self.optimizer, "name": self.name, "ids": self.ids}.items():
            if not isinstance(value, str | None):
                raise UsageError(f"{name}= must be a name, as a string, not {value!r:.80}")
        if isinstance(self.lr, bool) or not isinstance(self.lr, Real | None):
            raise UsageError(f"lr= must be a number, not {self.lr!r:.80}")
        for names in self.tables, self.as_tables, self.skip:
            is_list = isinstance(names, Collection) and not isinstance(names, str)
            if not is_list or not all(isinstance(name, str) for name in names):
                raise UsageError(f"tables=, as_tables= and skip= must be lists of strings, not {names!r:.80}")


@dataclass
class ImportReport:
    tool: str
    """What wrote the source, or its format."""
    entries: list[Entry] = field(default_factory=list)
    notes: Notes = field(default_factory=Notes)
    warnings: Notes = field(default_factory=Notes)
    """Reasons why training may not go on exactly as it would have."""
