"""A case, how to state one briefly, and its form on disk."""

import json
import posixpath
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from embzarr.conformance.cases.content import Json, basic, ids_in, key_of, optional_features
from embzarr.conformance.cases.encoder import Edits, Layout, encode, full_path

USER, WEIGHT = "tables/user", "tables/user/weight"

# What SPEC.md section 7 makes every reader check. Only a validator has to notice the other faults.
READER_RULES = frozenset(
    {"root-committed", "manifest-present", "manifest-digest", "file-present", "file-size"}
    | {"index-crc", "chunk-present", "chunk-crc", "file-digest", "crc-table"}
)


@dataclass(frozen=True)
class Case:
    rule: str
    variant: str
    content: Json

    @property
    def name(self) -> str:
        return f"{self.rule}/{self.variant}"

    @property
    def features(self) -> set[str]:
        return optional_features(self.content)

    def record(self) -> Json:
        head = {"name": self.name, "rule": self.rule, "features": sorted(self.features)}
        return head | self._details() | {"content": self.content}

    def export(self, folder: Path) -> None:
        folder.mkdir(parents=True)
        (folder / "case.json").write_bytes(json.dumps(self.record(), indent=1).encode() + b"\n")

    def _details(self) -> Json:
        raise NotImplementedError


@dataclass(frozen=True)
class ReaderCase(Case):
    layout: Layout = field(default_factory=Layout)
    outcome: Literal["valid", "invalid", "unsupported"] = "valid"
    file: str | None = None
    """Where the fault is."""
    json_path: str | None = None
    readers_must_reject: bool = False
    blocked: tuple[str, ...] = ()
    """The keys of the unsupported entries, unless the whole checkpoint is."""
    needs: tuple[str, ...] = ()
    """Optional features that its content does not show."""
    absent_ids: Mapping[str, list[Any]] = field(default_factory=dict)
    """Ids to look up that a table lacks, by its key."""

    @property
    def features(self) -> set[str]:
        compressor = {self.layout.compressor["name"]} if self.layout.compressor else set()
        in_dense = {"dense"} if (self.file or "").startswith("dense/") else set()
        return super().features | compressor | in_dense | set(self.needs)

    @property
    def row_reads(self) -> dict[str, list[int]]:
        """The rows to ask for, by table."""
        if self.outcome == "invalid":
            # Every fault in a chunk of this table is put into the chunk that holds row 5.
            on_the_way = posixpath.dirname(self.file or "") in ("", "tables", USER, WEIGHT)
            return {key_of("user"): [5]} if on_the_way and self.readers_must_reject else {}
        heights = {table["key"]: table["values"]["shape"][0] for table in self.content["tables"]}
        return {key: [rows - 1, 0, rows // 2, 0] for key, rows in heights.items() if rows}

    @property
    def id_lookups(self) -> dict[str, Json]:
        """The ids to ask for, as text, and their rows, by table."""
        lookups = {}
        for table in self.content["tables"]:
            if (absent := self.absent_ids.get(table["key"])) is not None:
                ids = ids_in(table["ids"])
                rows = [*range(len(ids))][::-1] + [-1] * len(absent)
                lookups[table["key"]] = {"ids": list(map(str, ids[::-1] + absent)), "rows": rows}
        return lookups

    def write(self, path: Path) -> None:
        path.mkdir(parents=True)
        for name, data in encode(self.content, self.layout).items():
            (path / name).parent.mkdir(parents=True, exist_ok=True)
            (path / name).write_bytes(data)

    def export(self, folder: Path) -> None:
        super().export(folder)
        self.write(folder / "checkpoint")

    def _details(self) -> Json:
        names = ("outcome", "file", "json_path", "readers_must_reject", "blocked", "row_reads", "id_lookups")
        return {name: getattr(self, name) for name in names}


@dataclass(frozen=True)
class WriterCase(Case):
    occupant: ReaderCase | None = None
    """The checkpoint that is already at the path."""

    def export(self, folder: Path) -> None:
        super().export(folder)
        if self.occupant:
            self.occupant.write(folder / "checkpoint")

    def _details(self) -> Json:
        return {"outcome": "refused" if self.occupant else "valid"}


def manifest_file(node: str) -> str:
    return posixpath.join(node, "zarr.json")


def valid(rule: str, variant: str, content: Json | None = None, **layout: Any) -> ReaderCase:
    return ReaderCase(rule, variant, content or basic(), Layout(**layout))


def invalid(
    rule: str, variant: str, file: str, at: str | None = None, content: Json | None = None, **layout: Any
) -> ReaderCase:
    in_plain_group = file.endswith(("/optimizer/zarr.json", "/id_map/zarr.json", "/ids/zarr.json"))
    required = rule in READER_RULES and not in_plain_group
    return ReaderCase(
        rule, variant, content or basic(), Layout(**layout), "invalid", file, at and full_path(at), required
    )


def edited(
    rule: str, variant: str, node: str, edits: Edits, at: str = "", content: Json | None = None, **layout: Any
) -> ReaderCase:
    """An invalid case whose fault is an edit of one node. It is `at` the first edit, unless told."""
    at = at or next(iter(edits))
    return invalid(rule, variant, manifest_file(node), at, content, edits={node: edits}, **layout)
