"""Rewrite a checkpoint in a canonical form that can be checked and read without embzarr."""

from collections.abc import Iterator, Mapping
from functools import partial

import numpy as np

from embzarr.array.codecs import byte_view, crc32c
from embzarr.array.reader import ArrayReader
from embzarr.array.source import ArraySource
from embzarr.checkpoint.builder import Builder
from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import VerifyReport, verify_tree
from embzarr.errors import StorageError, raise_first
from embzarr.format.documents import MANIFEST_NAME, bundled, digest
from embzarr.format.dtypes import NDArray
from embzarr.format.geometry import Box
from embzarr.parallel import Meter, Progress, Task, run_tasks
from embzarr.storage import Location
from embzarr.storage.base import Draft
from embzarr.tools.rewriting import Source, decoded_bytes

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
    sources: dict[tuple[str, str], _Checksummed] = {}
    reports = []

    def read_back(draft: Draft, root: bytes) -> None:
        written = Tree(draft.readable(), root)
        _add_documents(draft, written, root)
        reports.append(verify_tree(written, meter=meter))
        raise_first(reports[0].problems)
        run_tasks(_comparisons(written, sources, meter))

    with Builder(
        destination,
        original.run,
        compression=compression,
        expected=original.names,
        meter=meter,
        sha256=True,
        before_commit=read_back,
    ) as builder:
        raise_first(verify_tree(original.tree, meter=meter).problems)
        for stored in original.nodes():
            arrays = {name: _Checksummed(reader) for name, reader in stored.arrays().items()}
            sources |= {(stored.entry.key, name): array for name, array in arrays.items()}
            builder.write(stored.entry, arrays)
    return reports[0]


class _Checksummed(ArraySource):
    """Remembers the checksum, from before compression, of each box that is read."""

    def __init__(self, source: ArraySource) -> None:
        self.shape, self.dtype, self._source = source.shape, source.dtype, source
        self.crcs: dict[Box, int] = {}

    def read(self, box: Box) -> NDArray:
        values = self._source.read(box)
        self.crcs[box] = crc32c(byte_view(np.ascontiguousarray(values)))
        return values


def _add_documents(draft: Draft, written: Tree, root: bytes) -> None:
    sums = {MANIFEST_NAME: digest(root)} | dict(written.files())
    schemas = (f"schema/{file.parent.name}/{file.name}" for file in bundled("schema").glob("*/*.json"))
    for path in ["SPEC.md", *schemas]:
        draft.put(path, data := bundled(path).read_bytes())
        sums[path] = digest(data)
    draft.put(CHECKSUMS, "".join(f"{sums[path]}  {path}\n" for path in sorted(sums)).encode())


def _comparisons(
    written: Tree, sources: Mapping[tuple[str, str], _Checksummed], meter: Meter
) -> Iterator[Task]:
    def compare(reader: ArrayReader, box: Box, crc: int) -> None:
        values = reader.read(box)
        if crc32c(byte_view(values)) != crc:
            message = "the archive does not read back as the source did"
            raise StorageError(message, file=reader.path, table=reader.key, rows=box.rows)
        meter.advance(values.nbytes)

    for listing in written.listings():
        for name, reader in written.entry(listing).arrays().items():
            for box, crc in sources[listing.key, name].crcs.items():
                yield partial(compare, reader, box, crc)
