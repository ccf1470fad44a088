"""What an import did, assumed and left out."""

from dataclasses import dataclass, field

from embzarr.format.entries import Entry
from embzarr.messages import listed


class Remarks:
    """One line for each remark, however many keys it applies to."""

    def __init__(self) -> None:
        self.keys: dict[str, dict[str, None]] = {}
        """The keys that each remark is about."""

    def add(self, key: str, remark: str) -> None:
        self.keys.setdefault(remark, {})[key] = None

    def lines(self) -> list[str]:
        return [f"{listed(list(keys))}: {remark}" for remark, keys in self.keys.items()]


@dataclass
class ImportReport:
    tool: str
    """What wrote the source."""
    entries: list[Entry] = field(default_factory=list)
    notes: Remarks = field(default_factory=Remarks)
    warnings: Remarks = field(default_factory=Remarks)
    """Reasons why training may not go on exactly as it would have."""
