"""`archive`: a rewrite that changes no value, is read back, and carries the documents that explain it."""

from functools import partial

from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import VerifyReport, verify_tree
from embzarr.errors import raise_first
from embzarr.format.documents import MANIFEST_NAME, bundled, digest
from embzarr.parallel import BUSY_THREADS, Meter, Progress, run_tasks
from embzarr.rewrite.engine import Original, Rewriter, unchanged
from embzarr.storage import Location
from embzarr.storage.base import Draft, Store

CHECKSUMS = "SHA256SUMS"
_PASSES = 3  # verify the source, copy it, read the copy back


def archive(
    source: Location,
    destination: Location,
    *,
    weights_only: bool = False,
    discard_state: bool = False,
    compression: str | None = "zstd",
    chunk_bytes: int | None = None,
    progress: Progress | None = None,
) -> VerifyReport:
    """Copy into a canonical form that can be checked and read without embzarr.

    `weights_only` leaves out optimizer and job state, even if that is damaged. `discard_state` also leaves
    out the part of the model that is stored with the job's state, such as tensors in modules' extra state.
    `chunk_bytes` is as for `write`. Returns the report on the archive, which is committed only after it has
    been read back.
    """
    original = Original(source, weights_only, discard_state)
    meter = Meter(progress, _PASSES * sum(each.entry.decoded_bytes for each in original.entries()))
    with Rewriter(
        original, destination, unchanged, compression=compression, chunk_bytes=chunk_bytes, read_back=True
    ) as rewriter:
        _verify(original, meter)
        rewriter.run(meter, _copying_threads(original.tree.store, rewriter.store))
        root = rewriter.finish()
        written = Tree(rewriter.draft.readable(), root)
        _add_documents(rewriter.draft, written)
        report = verify_tree(written, already_read=rewriter.manifests)
        raise_first(report.problems)
        rewriter.draft.commit(root)
    return report


def _verify(original: Original, meter: Meter) -> None:
    """Damage in what a copy leaves out does not stop it, so that the weights can be salvaged."""
    if not original.weights_only:
        raise_first(verify_tree(original.tree, meter=meter).problems)
        return
    for stored in original.entries():
        readers = original.tree.open_all([stored])
        run_tasks(
            partial(each.check_contents, file) for each in readers for file in range(each.grid.file_count)
        )
        meter.advance(stored.entry.decoded_bytes)


def _copying_threads(*stores: Store) -> int:
    """One for each core and one to wait for the disk. More only help where they wait for a network."""
    return max([BUSY_THREADS + 1, *(store.threads for store in stores if store.is_networked)])


def _add_documents(draft: Draft, written: Tree) -> None:
    sums = {MANIFEST_NAME: written.root_sha256} | {file.path: file.sha256 for file in written.files()}
    schemas = (f"schema/{file.parent.name}/{file.name}" for file in bundled("schema").glob("*/*.json"))
    for path in ["SPEC.md", *schemas]:
        data = bundled(path).read_bytes()
        draft.put(path, data)
        sums[path] = digest(data)
    draft.put(CHECKSUMS, "".join(f"{sums[path]}  {path}\n" for path in sorted(sums)).encode())
