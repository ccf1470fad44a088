"""A checkpoint that is read from several damaged copies, each file from wherever its parts survive."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property, lru_cache
from typing import Any

from embzarr.array.mending import FileMender, mended_document
from embzarr.array.reader import ArrayReader, Home, manifest_on_worker
from embzarr.checkpoint.tree import Link, Tree
from embzarr.errors import CheckpointError, InvalidCheckpointError
from embzarr.format.array_manifest import ArrayManifest
from embzarr.format.delta import Base
from embzarr.format.documents import MANIFEST_NAME, PLAIN_GROUP, digest, parse_group
from embzarr.format.entries import ArraySpec
from embzarr.format.grid import flat_index
from embzarr.format.root import NODES, Root, RunRecord
from embzarr.format.rules import MAX_MANIFEST_BYTES
from embzarr.storage.base import HeldFile, InputFile, ReadOnlyStore, Store

_MOST_WRONG_IN_ROOT = 16
"""Bytes. Damage to a child would change nearly all 64 digits of its digest."""


def versions_of(copies: Sequence[Store], path: str, most_bytes: int = MAX_MANIFEST_BYTES) -> list[bytes]:
    """What each copy that can be read has at a path."""
    found = []
    for store in copies:
        with suppress(OSError, EOFError, InvalidCheckpointError), store.open(path) as source:
            found.append(source.read(0, min(source.size, most_bytes)))
    return found


class MendedTree(Tree):
    """The first copy says which checkpoint it is. Any other gives only what has the right digest."""

    def __init__(self, copies: Sequence[Store], is_base: bool = False, sha256: str | None = None) -> None:
        """`sha256` is the digest of the root, if a delta has given it."""
        self.copies = copies
        roots = versions_of(copies, MANIFEST_NAME)
        vouched = mended_document(roots, sha256) if sha256 else None
        super().__init__(copies[0], vouched or self._chosen_root(roots), is_base)

    def _chosen_root(self, roots: list[bytes]) -> bytes | None:
        """No digest covers a root, so it is judged by its children."""
        own_root, own_run = (versions_of(self.copies[:1], f"{at}{MANIFEST_NAME}") for at in ("", "run/"))
        for data in [*own_root, *self._derived_roots(roots), *roots]:
            with suppress(CheckpointError):
                root = Root.parse(data)
                tops = {
                    name: self._document(f"{name}/{MANIFEST_NAME}", sha256) if name in NODES else None
                    for name, sha256 in root.children.items()
                }
                run = tops["run"] or b""
                RunRecord.parse(run, root)
                is_ours = _is_near(data, own_root) or _is_near(run, own_run) or not (own_root or own_run)
                if is_ours and all(tops.values()):
                    return data
        return None

    def _derived_roots(self, damaged: list[bytes]) -> Iterator[bytes]:
        """A damaged root still vouches for the children from which it can be made again."""
        for store in self.copies:
            tops = {name: data for name in NODES for data in versions_of([store], f"{name}/{MANIFEST_NAME}")}
            with suppress(CheckpointError):
                run = parse_group(tops.get("run", b""), "run")
                root = Root(
                    run["save_id"], {name: digest(data) for name, data in tops.items()}, run["version"]
                )
                if _is_near(root.to_bytes(), damaged):
                    yield root.to_bytes()

    def _document(self, path: str, sha256: str) -> bytes | None:
        if sha256 == digest(PLAIN_GROUP):
            return PLAIN_GROUP
        return mended_document(versions_of(self.copies, path), sha256)

    def _fetch(self, link: Link) -> bytes:
        return self._document(f"{link.path}/{MANIFEST_NAME}", link.sha256) or super()._fetch(link)

    def _open_base(self, named: Base) -> Tree:
        return MendedTree([each.relative(named.path) for each in self.copies], True, named.sha256)

    def _store_of(self, path: str, manifest: ArrayManifest, home: Home) -> Store:
        return _MendedArray(self.copies, path, manifest.spec, home.sha256, manifest)


def _is_near(data: bytes, others: Sequence[bytes]) -> bool:
    alike = (each for each in others if len(each) == len(data))
    return any(sum(a != b for a, b in zip(data, each, strict=True)) <= _MOST_WRONG_IN_ROOT for each in alike)


class _MendedArray(ReadOnlyStore):
    """The files of one array. What is still damaged in one is for the ordinary reader to find."""

    def __init__(
        self,
        copies: Sequence[Store],
        path: str,
        spec: ArraySpec,
        sha256: str,
        manifest: ArrayManifest | None = None,
    ) -> None:
        self._copies, self._path, self._spec, self._sha256 = tuple(copies), path, spec, sha256
        self.location, self._given = copies[0].location, manifest
        self._whole: dict[int, Store | None] = {}

    def for_worker(self) -> tuple[Any, ...]:
        return _MendedArray, (self._copies, self._path, self._spec, self._sha256)

    @property
    def threads_for_small_io(self) -> int:
        return self._copies[0].threads_for_small_io

    @cached_property
    def _manifest(self) -> ArrayManifest:
        return self._given or manifest_on_worker(self, self._path, self._spec, self._sha256)

    @contextmanager
    def open(self, path: str) -> Iterator[InputFile]:
        if path.endswith(MANIFEST_NAME):
            yield HeldFile(mended_document(versions_of(self._copies, path), self._sha256) or b"")
            return
        position = tuple(map(int, re.split("[./]", path.removeprefix(f"{self._path}/"))[1:]))
        file = flat_index(position, self._manifest.grid.files_per_axis)
        if file not in self._whole:
            self._whole[file] = next((each for each in self._copies if self._is_whole(each, file)), None)
        whole = self._whole[file]
        if not whole and (mended := _mended(self, path, file)):
            yield HeldFile(mended)
            return
        with (whole or self._copies[0]).open(path) as source:
            yield source

    def _is_whole(self, store: Store, file: int) -> bool:
        with suppress(CheckpointError):
            ArrayReader(store, self._path, self._manifest).read_file(file, copy=len)
            return True
        return False

    def mend(self, path: str, file: int) -> bytes | None:
        """Damage that keeps a chunk's CRC shows only in a SHA-256. With one, each copy is tried first."""
        record = self._manifest.files[file]
        versions, results = versions_of(self._copies, path, record.size), []
        for first in range(len(versions) if record.sha256 else min(1, len(versions))):
            results.append(FileMender(self._manifest, file, versions[first:] + versions[:first]).mended())
            if results[-1] and digest(results[-1]) == record.sha256:
                return results[-1]
        return results[0] if results else None


_mended = lru_cache(maxsize=8)(_MendedArray.mend)
