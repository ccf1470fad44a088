"""The top of a checkpoint: the root, the run, and the indexes of tables and dense entries."""

import operator
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, NamedTuple, Self

from embzarr.errors import (
    CheckpointError,
    InvalidCheckpointError,
    UnsupportedError,
    UsageError,
    locate,
    raise_first,
)
from embzarr.format import documents, tagged
from embzarr.format.delta import Base
from embzarr.format.documents import (
    MAJOR,
    MINOR,
    VERSION,
    Json,
    check_features,
    group_bytes,
    integers,
    lacks_features,
    manifest_in,
    parse_group,
)
from embzarr.format.entries import DENSE, STATE, TABLES, Entry, known_features
from embzarr.format.geometry import Shape
from embzarr.format.names import check_folders
from embzarr.format.rules import MAX_SAFE_INTEGER, Rule, broken
from embzarr.format.run import UNNAMED, DamagedFile, LostRows, NotFinite, Retention, RunId, WrittenSinceBase
from embzarr.format.state import JobState
from embzarr.version import __version__

NODES = ("run", TABLES, DENSE, STATE)
"""The children that a root can have."""
_VERSION = re.compile(r"(0|[1-9][0-9]{0,8})\.(0|[1-9][0-9]{0,8})")


@dataclass(frozen=True)
class Root:
    save_id: str
    children: Mapping[str, str]
    version: str = VERSION

    @property
    def is_newer(self) -> bool:
        """Whether it may have fields that this release does not know."""
        return int(self.version.partition(".")[2]) > MINOR

    def to_bytes(self) -> bytes:
        return group_bytes(
            {
                "version": self.version,
                "save_id": self.save_id,
                "required_features": [],
                "children": dict(self.children),
            }
        )

    @classmethod
    def parse(cls, data: bytes) -> Self:
        document = documents.loads(data)
        manifest = manifest_in(document)
        if manifest is None:
            raise broken(Rule.ROOT_COMMITTED, "the file has no attributes.embzarr")
        version = manifest.get("version") if isinstance(manifest, dict) else None
        if isinstance(version, str) and (match := _VERSION.fullmatch(version)) and int(match[1]) != MAJOR:
            raise UnsupportedError(
                f"the checkpoint has format {version} and this release reads {MAJOR}.x; upgrade embzarr",
                rule=Rule.VERSION_MAJOR,
                json_path="$.attributes.embzarr.version",
            )
        check_features(manifest, known=())
        documents.check_schema(document, "root", len(data))
        return cls(manifest["save_id"], manifest["children"], manifest["version"])


def check_step(step: Any, what: str = "step") -> int | None:
    if step is None:
        return None
    try:
        if not isinstance(step, bool) and 0 <= (number := operator.index(step)) <= MAX_SAFE_INTEGER:
            return number
    except TypeError:
        pass
    raise UsageError(f"{what} must be None or an integer from 0 to 2**53 - 1, not {step!r}")


class Origin(NamedTuple):
    """Which save made a checkpoint. Format 1.0 records neither the time nor the writer."""

    save_id: str
    created: datetime | None = None
    writer: str | None = None
    sha256: str | None = None
    """For the source of a rewritten checkpoint, the digest of its root."""
    operation: str | None = None
    """For such a source, what was done to it."""

    @classmethod
    def new(cls, save_id: str) -> "Origin":
        return cls(save_id, datetime.now(UTC), f"embzarr {__version__}")

    def to_json(self) -> Json:
        fields = self._asdict()
        if self.created:
            fields["created"] = self.created.isoformat(timespec="microseconds").replace("+00:00", "Z")
        return {name: value for name, value in fields.items() if value is not None}

    @classmethod
    def from_json(cls, record: Json, where: str) -> "Origin":
        """`where` is "source." for that member of the run's manifest, and "" for the manifest itself."""
        try:
            created = datetime.fromisoformat(record["created"]) if "created" in record else None
        except ValueError as error:
            raise broken(Rule.MANIFEST_SCHEMA, f"not a time: {error}", f"{where}created") from None
        origin = cls(record["save_id"], created, record.get("writer"))
        if not where:
            return origin
        return origin._replace(sha256=record.get("sha256"), operation=record.get("operation"))


@dataclass(frozen=True)
class RunRecord:
    step: int | None = None
    metadata: Mapping[Any, Any] = field(default_factory=dict)
    extra_state: Mapping[str, Any] = field(default_factory=dict)
    """Model state that is not a tensor, by key."""
    managed_as: str | None = None
    """The name that a checkpoint manager gave the checkpoint, and under which it may delete it."""
    is_base: bool = False
    """The manager means it as a base."""
    base: Base | None = None
    spent: WrittenSinceBase | None = None
    resumed_from: str | None = None
    """In a manager's first save after a load: the name of the checkpoint that was loaded."""
    abandoned: tuple[tuple[str, str], ...] = ()
    """The first and last name of each range of the manager's checkpoints that the job has gone back on."""
    damaged: tuple[DamagedFile, ...] = ()
    """Of the manager's other checkpoints."""
    retention: Retention | None = None
    run_id: RunId | None = None
    not_finite: NotFinite | None = None
    """None if the writer did not look."""
    origin: Origin | None = None
    """As read. A save always records its own."""
    source: Origin | None = None
    """The checkpoint that this one was made from."""
    is_archive: bool = False
    lost: tuple[LostRows, ...] = ()
    """What a salvage has put zeros in place of."""

    @property
    def run(self) -> RunId | None:
        """The run that it belongs to, if any."""
        if self.run_id:
            return self.run_id
        return UNNAMED if self.managed_as else None

    @classmethod
    def checked(cls, step: Any, metadata: Any, extra_state: Mapping[str, Any] | None = None) -> Self:
        """Validate a user's values before anything is written, and copy them against later changes."""
        if metadata is not None and not isinstance(metadata, Mapping):
            raise UsageError(f"metadata must be a dict, not {type(metadata).__name__}")
        draft = Root("0" * 32, {})
        run = cls(check_step(step), metadata or {}, extra_state or {})
        try:
            return cls.parse(run.to_bytes(Origin(draft.save_id)), draft)
        except InvalidCheckpointError as error:
            message = f"the metadata or extra state cannot be stored: {error.message}"
            raise UsageError(message, rule=error.rule) from None

    def to_bytes(self, origin: Origin) -> bytes:
        manifest = {
            "version": VERSION,
            **origin.to_json(),
            "step": self.step,
            "metadata": tagged.encode(self.metadata, "metadata"),
            "extra_state": tagged.encode_each(self.extra_state, "state_dict"),
        }
        optional = {
            "managed_base_as" if self.is_base else "managed_as": self.managed_as,
            "base": self.base._asdict() if self.base else None,
            "spent": self.spent._asdict() if self.spent else None,
            "resumed_from": self.resumed_from,
            "abandoned": [list(names) for names in self.abandoned],
            "damaged": [list(each) for each in self.damaged],
            "retention": self.retention.to_json() if self.retention else None,
            "run_id": self.run_id.to_json() if self.run_id else None,
            "not_finite": self.not_finite._asdict() if self.not_finite else None,
            "source": self.source.to_json() if self.source else None,
            "archive": self.is_archive,
            "lost": [each.to_json() for each in self.lost],
        }
        return group_bytes(manifest | {name: value for name, value in optional.items() if value})

    @classmethod
    def parse(cls, data: bytes, root: Root) -> Self:
        manifest = parse_group(data, "run", version=root.version)
        for name in ("version", "save_id"):
            if manifest[name] != getattr(root, name):
                message = f"{name} is {manifest[name]}, but the root zarr.json says {getattr(root, name)}"
                raise broken(Rule.RUN_AGREES, message, name)
        metadata = tagged.decode(manifest["metadata"], "metadata")
        if not isinstance(metadata, dict):
            raise broken(Rule.JSON_TAGGED, "metadata must decode to a mapping", "metadata")
        step = None if manifest["step"] is None else int(manifest["step"])
        extra_state = tagged.decode_each(manifest.get("extra_state", {}), "extra_state")
        source = Origin.from_json(manifest["source"], "source.") if "source" in manifest else None
        return cls(
            step,
            metadata,
            extra_state,
            managed_as=manifest.get("managed_as") or manifest.get("managed_base_as"),
            is_base="managed_base_as" in manifest,
            base=Base.from_json(manifest["base"]) if "base" in manifest else None,
            spent=WrittenSinceBase.from_json(manifest["spent"]) if "spent" in manifest else None,
            resumed_from=manifest.get("resumed_from"),
            abandoned=tuple((first, last) for first, last in manifest.get("abandoned", ())),
            damaged=tuple(DamagedFile(*each) for each in manifest.get("damaged", ())),
            retention=Retention.from_json(manifest["retention"]) if "retention" in manifest else None,
            run_id=RunId.from_json(manifest["run_id"]) if "run_id" in manifest else None,
            not_finite=NotFinite.from_json(manifest["not_finite"]) if "not_finite" in manifest else None,
            origin=Origin.from_json(manifest, ""),
            source=source,
            is_archive=manifest.get("archive", False),
            lost=tuple(map(LostRows.from_json, manifest.get("lost", ()))),
        )


class Listing(NamedTuple):
    """An entry as its index lists it."""

    section: str
    key: str
    name: str
    folder: str
    shape: Shape
    dtype: str
    aliases: tuple[str, ...]
    sha256: str
    unknown_features: tuple[str, ...] = ()
    """With any, the shape and type are unknown too, and left empty."""

    @classmethod
    def of(cls, entry: Entry, folder: str, sha256: str) -> "Listing":
        return cls(
            entry.section,
            entry.key,
            entry.short_name,
            folder,
            entry.shape,
            entry.dtype,
            entry.aliases,
            sha256,
        )

    @property
    def path(self) -> str:
        return f"{self.section}/{self.folder}"

    @property
    def keys(self) -> tuple[str, ...]:
        return (self.key, *self.aliases)

    def check_supported(self) -> None:
        if self.unknown_features:
            raise locate(
                lacks_features(self.unknown_features),
                file=f"{self.section}/{documents.MANIFEST_NAME}",
                table=self.key,
            )

    def check_against(self, entry: Entry) -> None:
        fields = {"key": entry.key, "name": entry.short_name, "shape": entry.shape, "dtype": entry.dtype}
        raise_first(
            broken(
                Rule.INDEX_AGREES, f"{name} is {value!r}, but the index says {getattr(self, name)!r}", name
            )
            for name, value in fields.items()
            if value != getattr(self, name)
        )


def index_bytes(listings: Iterable[Listing], state: JobState | None = None) -> bytes:
    entries = [_listing_json(listing) for listing in listings]
    return group_bytes((state.to_json() if state else {}) | {"entries": entries})


def _listing_json(listing: Listing) -> Json:
    item: Json = {"key": listing.key}
    if listing.section == TABLES:
        item["name"] = listing.name
    item |= {"folder": listing.folder, "shape": list(listing.shape), "dtype": listing.dtype}
    if listing.aliases:
        item["aliases"] = list(listing.aliases)
    item["sha256"] = listing.sha256
    return item


def parse_index(data: bytes, section: str, version: str = VERSION) -> list[Listing]:
    return _listings(parse_group(data, f"{section}-index", version=version), section, version)


def parse_state(data: bytes, version: str = VERSION) -> tuple[JobState, list[Listing]]:
    manifest = parse_group(data, "state-index", version=version)
    state, listings = JobState.from_json(manifest), _listings(manifest, STATE, version)
    types = {each.key: None if each.unknown_features else (each.shape, each.dtype) for each in listings}
    raise_first(state.check(types))
    return state, listings


def _listing(item: Json, section: str, known: tuple[str, ...]) -> Listing:
    unknown = tuple(feature for feature in item.get("required_features", ()) if feature not in known)
    shape, dtype = ((), "") if unknown else (integers(item["shape"]), item["dtype"])
    name, aliases = item["name" if section == TABLES else "key"], tuple(item.get("aliases", ()))
    return Listing(section, item["key"], name, item["folder"], shape, dtype, aliases, item["sha256"], unknown)


def _listings(manifest: Json, section: str, version: str) -> list[Listing]:
    known = known_features(section, version)
    listings = [_listing(item, section, known) for item in manifest["entries"]]
    folders = ((listing.folder, f"entries[{i}].folder") for i, listing in enumerate(listings))
    raise_first([*check_folders(folders), *check_keys(listings)])
    return listings


def check_keys(listings: Iterable[Listing], taken: Iterable[str] = ()) -> Iterator[CheckpointError]:
    seen = set(taken)
    for i, listing in enumerate(listings):
        for key in listing.keys:
            if key in seen:
                yield broken(Rule.KEY_UNIQUE, f"the key {key!r} is used twice", f"entries[{i}]")
            seen.add(key)
