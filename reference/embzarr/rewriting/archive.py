"""`archive`: a rewrite that changes no value, is read back, and carries the documents that explain it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor

from embzarr.array.reader import ArrayReader
from embzarr.checkpoint.builder import Builder, Encoding
from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import Checked, VerifyReport, file_key, verify_tree
from embzarr.errors import raise_first
from embzarr.parallel import Progress
from embzarr.rewriting.engine import Contents, Rewrite, entries_of
from embzarr.rewriting.job_state import weights_of
from embzarr.rewriting.runs import Source, apply
from embzarr.storage import Location
from embzarr.storage.base import Store
from embzarr.workers import Workers


def archive(
    source: Location,
    destination: Location,
    *,
    weights_only: bool = False,
    discard_state: bool = False,
    compression: str | None = "zstd",
    chunk_bytes: int | None = None,
    executor: Executor | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Copy a checkpoint or a run into a canonical form that can be checked and read without embzarr.

    If `destination` ends in `.zip`, one checkpoint becomes one file. `weights_only` leaves out optimizer and
    job state, even if that is damaged. `discard_state` also leaves out the part of the model that is stored
    with the job's state, such as tensors in modules' extra state. `chunk_bytes` is as for `write`. Returns
    the report on the archive, which is committed only after it has been read back.
    """
    encoding = Encoding(None if compression == "none" else compression, chunk_bytes)
    rewrite = _Archive(Workers(executor, progress), encoding, weights_only or discard_state, discard_state)
    notes = apply(rewrite, Source.at(source), destination).notes
    return VerifyReport([], len(rewrite.sizes), sum(rewrite.sizes), notes=tuple(notes))


class _Archive(Rewrite):
    def __init__(self, workers: Workers, encoding: Encoding, weights_only: bool, discard_state: bool) -> None:
        super().__init__(workers)
        self.operation = "archive, weights only" if weights_only else "archive"
        self.encoding, self.options = encoding, (encoding, discard_state)
        self._weights_only, self._discard_state = weights_only, discard_state
        self._checked: Checked = {}
        self.sizes: list[int] = []
        """Of the chunk files that were written."""

    def prepare(self, trees: Sequence[Tree]) -> None:
        """Fail soon where that is cheap. Every chunk is checked when it is read."""
        if self._weights_only:  # what is left out may be damaged
            return
        for tree in trees:
            raise_first(verify_tree(tree, quick=True, checked=self._checked).problems)

    def contents(self, tree: Tree) -> Contents:
        return weights_of(tree, self._discard_state) if self._weights_only else Contents.of(tree)

    def makes_archive(self, tree: Tree) -> bool:
        return True

    def recall(self, tree: Tree, written: Store) -> None:
        super().recall(tree, written)
        archive = Tree(written)
        for reader in _readers(archive):
            self._count(archive, reader)

    def _count(self, archive: Tree, reader: ArrayReader) -> None:
        if reader.store is archive.store:
            self.sizes += [record.size for record in reader.manifest.files]

    def check(self, tree: Tree, written: Tree, builder: Builder) -> None:
        """Check every rule.

        A file is not read again if its manifest has what was read back, or it is a base's.
        """
        checked: Checked = {}
        for reader in _readers(written):
            self._count(written, reader)
            is_own = reader.store is written.store
            for file, record in enumerate(reader.manifest.files):
                if not is_own or builder.files.get((reader.path, file)) == record:
                    checked[file_key(reader, file)] = []
        raise_first(verify_tree(written, workers=Workers(self.workers.executor), checked=checked).problems)


def _readers(archive: Tree) -> Iterator[ArrayReader]:
    """Of its own arrays, and of those that it takes from a base."""
    for stored in entries_of(archive, archive.all_listings()):
        yield from archive.open_all([stored])
