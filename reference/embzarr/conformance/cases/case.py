"""A case, how to state one briefly, and its form on disk."""

import json
import posixpath
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeVar

from embzarr.conformance.cases.content import (
    Json,
    basic,
    entries_in,
    key_of,
    optional_features,
    required_features,
    rows_by_id,
    table,
)
from embzarr.conformance.cases.encoder import Edits, Layout, encode, full_path

T = TypeVar("T")

USER, WEIGHT = "tables/user", "tables/user/weight"

# What SPEC.md section 7 makes every reader check. Only a validator has to notice the other faults.
READER_RULES = frozenset(
    {"root-committed", "manifest-present", "manifest-digest", "file-present", "file-size"}
    | {"index-crc", "chunk-present", "chunk-crc", "file-digest", "crc-table"}
    | {"base-present", "base-same"}
)
PLAIN_GROUPS = ("optimizer", "id_map", "ids", "columns", "patch")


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
    rows_at_fault: Mapping[str, list[int]] | None = None
    """In an invalid case, rows that depend on the fault, by table. None is row 5, if that is on its way."""
    real_path: str = "checkpoint"
    """Within the case's folder."""
    links: Mapping[str, str] = field(default_factory=dict)
    """Where each link in the case's folder leads. One is `checkpoint`, unless that is the real path."""
    path: str = "checkpoint"
    """What the kit asks for."""
    earlier: "ReaderCase | None" = None
    """What the same process reads at the same path just before."""

    @property
    def entry_features(self) -> dict[str, set[str]]:
        """The required features that each entry uses, by key."""
        of_deltas = {key: delta.features(self.layout.version) for key, delta in self.layout.deltas.items()}
        return {
            entry["key"]: {*required_features(entry), *of_deltas.get(entry["key"], ())}
            for entry in entries_in(self.content)
        }

    @property
    def features(self) -> set[str]:
        layouts = [self.layout, self.layout.of_base()] if self.layout.base else [self.layout]
        compressors = {each.compressor["name"] for each in layouts if each.compressor}
        in_dense = {"dense"} if (self.file or "").startswith("dense/") else set()
        return super().features.union(compressors, in_dense, self.needs, *self.entry_features.values())

    @property
    def row_reads(self) -> dict[str, list[int]]:
        """The rows to ask for, by table."""
        if self.rows_at_fault is not None:
            return dict(self.rows_at_fault)
        if self.outcome == "invalid":
            # Every fault in a chunk of this table is put into the chunk that holds row 5.
            on_the_way = posixpath.dirname(self.file or "") in ("", "tables", USER, WEIGHT)
            return {key_of("user"): [5]} if on_the_way and self.readers_must_reject else {}
        heights = {table["key"]: table["values"]["shape"][0] for table in self.content["tables"]}
        reads = {key: [rows - 1, 0, rows // 2, 0] for key, rows in heights.items() if rows}
        for key in reads.keys() & self.layout.deltas.keys():
            reads[key] += _sample(range(heights[key]))  # patched or not
        return reads

    @property
    def id_lookups(self) -> dict[str, Json]:
        """The ids to ask for, as text, and their rows, by table."""
        lookups = {}
        for entry in self.content["tables"]:
            if (absent := self.absent_ids.get(entry["key"])) is not None:
                # A wrong index may hide an id that the table has, and only a validator can know.
                is_misled = self.outcome == "invalid" and self.rule == "ids-index"
                held = [] if is_misled else _sample(list(rows_by_id(entry["ids"]).items()))
                asked = [*reversed(held), *((each, -1) for each in absent), *held[:1]]
                lookups[entry["key"]] = {
                    "ids": [str(each) for each, _ in asked],
                    "rows": [row for _, row in asked],
                }
        return lookups

    def write(self, path: Path) -> None:
        for link, target in self.links.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            (path.parent / link).symlink_to(target)
        path = path.parent / self.real_path if self.links else path
        path.mkdir(parents=True)
        files = encode(self.content, self.layout)
        for folder in sorted({posixpath.dirname(name) for name in files}):
            (path / folder).mkdir(parents=True, exist_ok=True)
        for name, data in files.items():
            (path / name).write_bytes(data)

    def export(self, folder: Path) -> None:
        super().export(folder)
        self.write(folder / "checkpoint")

    def _details(self) -> Json:
        names = ("outcome", "path", "file", "json_path", "readers_must_reject", "blocked")
        return {name: getattr(self, name) for name in (*names, "row_reads", "id_lookups")}


@dataclass(frozen=True)
class WriterCase(Case):
    occupant: ReaderCase | None = None
    """The checkpoint that is already at the path."""
    twice: bool = False
    """Whether to ask for a second save of the same content, which needs a `save_id` of its own."""
    large_shape: tuple[int, int] | None = None
    """That of a further table, which is too large to keep in memory or to export."""
    base: ReaderCase | None = None
    """The checkpoint to write a delta of. If its outcome is not valid, the writer has to refuse."""
    base_path: str = "base"
    """Within the case's folder."""
    is_behind_link: bool = False
    """Whether the path leads through a link to a folder at another depth."""

    @property
    def features(self) -> set[str]:
        return super().features | ({"deltas"} if self.base else set())

    @property
    def is_refused(self) -> bool:
        return bool(self.occupant or (self.base and self.base.outcome != "valid"))

    def whole_content(self) -> Json:
        large = [table("large", self.large_shape)] if self.large_shape else []
        return self.content | {"tables": self.content["tables"] + large}

    @property
    def paths(self) -> dict[str, str]:
        """Those of the request, within the case's folder."""
        path = "link/checkpoint" if self.is_behind_link else "checkpoint"
        return {"path": path} | ({"base": self.base_path} if self.base else {})

    def prepare(self, folder: Path) -> None:
        """Make what has to be there before the write."""
        if self.is_behind_link:
            (folder / "disk/runs").mkdir(parents=True)
            (folder / "link").symlink_to("disk/runs")
        if self.occupant:
            self.occupant.write(folder / self.paths["path"])
        if self.base:
            self.base.write(folder / self.base_path)

    def export(self, folder: Path) -> None:
        super().export(folder)
        self.prepare(folder)

    def _details(self) -> Json:
        return {"outcome": "refused" if self.is_refused else "valid", **self.paths}


def _sample(items: Sequence[T]) -> list[T]:
    """All of a few, and of many both ends and some hundreds between."""
    if len(items) <= 300:
        return list(items)
    return [*items[:50], *items[50 : -50 : len(items) // 200 | 1], *items[-50:]]


def manifest_file(node: str) -> str:
    return posixpath.join(node, "zarr.json")


def valid(rule: str, variant: str, content: Json | None = None, **layout: Any) -> ReaderCase:
    return ReaderCase(rule, variant, content or basic(), Layout(**layout))


def invalid(
    rule: str, variant: str, file: str, /, at: str | None = None, content: Json | None = None, **layout: Any
) -> ReaderCase:
    in_plain_group = file.endswith(tuple(f"/{group}/zarr.json" for group in PLAIN_GROUPS))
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
