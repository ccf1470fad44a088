"""Rewrite a checkpoint in a canonical form that can be checked and read without embzarr."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Self

from embzarr.array.codecs import byte_view, crc32c
from embzarr.array.reader import sha256_of
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import VerifyReport, verify_tree
from embzarr.checkpoint.views import View
from embzarr.convert.rewriting import Source, decoded_bytes
from embzarr.errors import StorageError
from embzarr.format.array_manifest import ArrayManifest, file_name
from embzarr.format.boxes import Box
from embzarr.format.documents import MANIFEST_NAME, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import DENSE, TABLES, Entry
from embzarr.format.rules import Rule
from embzarr.format.schemas import bundled
from embzarr.parallel import Meter, Progress, map_in_order, run_tasks
from embzarr.storage import Location
from embzarr.storage.base import READ_FAILURES, fail_reading

CHECKSUMS = "SHA256SUMS"
_PASSES = 4  # verify the source, copy it, verify the copy, compare its values


def archive(
    source: Location,
    destination: Location,
    *,
    with_optimizer: bool = True,
    compression: str | None = "zstd",
    progress: Progress | None = None,
) -> VerifyReport:
    """Returns the report on the archive, which is committed only after it has been read back."""
    original = Source(source, destination, with_optimizer)
    meter = Meter(progress, _PASSES * decoded_bytes(node.entry for node in original.nodes()))
    with _Archiver(destination, original.run, compression, original.names, meter) as archiver:
        verify_tree(original.tree, meter=meter)._raise_first()
        for node in original.nodes():
            views = {name: View(reader) for name, reader in original.tree.arrays(node).items()}
            archiver.write(
                node.entry, {n: partial(archiver.note, node.entry.key, n, v) for n, v in views.items()}
            )
    return archiver.report


class _Archiver(Builder):
    report: VerifyReport

    def __enter__(self) -> Self:
        self._value_crcs: dict[tuple[str, str], dict[Box, int]] = {}
        return super().__enter__()

    @contextmanager
    def note(self, key: str, name: str, view: View, box: Box) -> Iterator[NDArray]:
        """Lend a box, and remember its checksum from before compression."""
        values = view.read(box)
        self._value_crcs.setdefault((key, name), {})[box] = crc32c(byte_view(values))
        yield values

    def finish(self, entry: Entry, folder: str, manifests: Mapping[str, ArrayManifest]) -> None:
        def with_sums(name: str, manifest: ArrayManifest) -> ArrayManifest:
            array = f"{entry.section}/{folder}/{name}"
            paths = [f"{array}/{file_name(manifest.grid, i)}" for i in range(len(manifest.files))]
            sums = map_in_order(partial(sha256_of, self.draft.readable()), paths)
            return replace(
                manifest, files=[f._replace(sha256=s) for f, s in zip(manifest.files, sums, strict=True)]
            )

        try:
            manifests = {name: with_sums(name, manifest) for name, manifest in manifests.items()}
        except READ_FAILURES as error:
            fail_reading(error, f"{entry.section}/{folder}", if_missing=Rule.FILE_PRESENT)
        super().finish(entry, folder, manifests)

    def _commit(self) -> None:
        root = self._write_top()
        written = Tree(self.draft.readable(), root)
        sums = {MANIFEST_NAME: digest(root)} | dict(written.files())
        schemas = (f"schema/{file.parent.name}/{file.name}" for file in bundled("schema").glob("*/*.json"))
        for path in ["SPEC.md", *schemas]:
            self.draft.put(path, data := bundled(path).read_bytes())
            sums[path] = digest(data)
        self.draft.put(CHECKSUMS, "".join(f"{sums[path]}  {path}\n" for path in sorted(sums)).encode())
        self.report = verify_tree(written, meter=self._meter)
        self.report._raise_first()
        run_tasks(self._comparisons(written))
        self.draft.commit(root)

    def _comparisons(self, written: Tree) -> Iterator[partial[None]]:
        for listing in written.index(TABLES) + written.index(DENSE):
            for name, reader in written.arrays(written.node(listing)).items():
                for box, crc in self._value_crcs.get((listing.key, name), {}).items():
                    yield partial(self._compare, View(reader), box, crc)

    def _compare(self, view: View, box: Box, crc: int) -> None:
        values = view.read(box)
        if crc32c(byte_view(values)) != crc:
            message = "the archive does not read back as the source did"
            raise StorageError(message, file=view.reader.path, table=view.reader.key, rows=box.rows)
        self._meter.advance(values.nbytes)
