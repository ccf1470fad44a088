"""The documents beside an archive's root: the spec, the schemas, and the SHA-256 of every file."""

import re
from collections.abc import Iterator

from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, InvalidCheckpointError, locate
from embzarr.format.documents import MANIFEST_NAME, bundled, digest
from embzarr.format.rules import MAX_MANIFEST_BYTES, Rule
from embzarr.storage.base import READ_FAILURES, Store, fail_reading

SUMS, SPEC = "SHA256SUMS", "SPEC.md"
DOCUMENT = re.compile(r"SHA256SUMS|SPEC\.md|schema/[0-9]+\.[0-9]+/[\w-]+\.json")
_LINE = re.compile(r"([0-9a-f]{64})  (.+)")
MOST_SUMS_BYTES = 2**30


def is_archive(tree: Tree) -> bool:
    """Before format 1.2 an archive did not say so."""
    run = tree.run()
    could_be = tree.root.version == "1.0" or (tree.root.version == "1.1" and run.source is not None)
    return run.is_archive or (could_be and (tree.store.has(SUMS) or tree.store.has(SPEC)))


def own_documents(tree: Tree) -> dict[str, bytes]:
    """Those of this release. A delta cannot be read without its base, and so leaves the spec to that."""
    if tree.run().base:
        return with_sums(tree, {})
    schemas = (f"schema/{file.parent.name}/{file.name}" for file in bundled("schema").glob("*/*.json"))
    return with_sums(tree, {path: bundled(path).read_bytes() for path in [SPEC, *schemas]})


def with_sums(tree: Tree, documents: dict[str, bytes]) -> dict[str, bytes]:
    sums = _sums_of_chain(tree) | {path: digest(data) for path, data in documents.items()}
    return documents | {SUMS: "".join(f"{sums[path]}  {path}\n" for path in sorted(sums)).encode()}


def _sums_of_chain(tree: Tree) -> dict[str, str | None]:
    return {MANIFEST_NAME: tree.root_sha256} | {file.path: file.sha256 for file in tree.files()}


def read_document(store: Store, path: str) -> bytes:
    try:
        with store.open(path) as source:
            return source.read_all(MOST_SUMS_BYTES if path == SUMS else MAX_MANIFEST_BYTES)
    except READ_FAILURES as error:
        fail_reading(error, path, if_missing=Rule.ARCHIVE_SUMS)


def listed_sums(data: bytes) -> tuple[dict[str, str], list[int]]:
    """By path; and the numbers of the lines that give none."""
    *lines, rest = data.decode("latin-1").split("\n")
    found = [_LINE.fullmatch(line) for line in lines]
    if rest:  # a last line that does not end
        found.append(None)
    return {each[2]: each[1] for each in found if each}, [n for n, each in enumerate(found, 1) if not each]


def stored_documents(tree: Tree) -> dict[str, bytes]:
    """For an archive that has no `document_problems`."""
    paths = listed_sums(read_document(tree.store, SUMS))[0]
    return {path: read_document(tree.store, path) for path in [*filter(DOCUMENT.fullmatch, paths), SUMS]}


def document_problems(tree: Tree) -> list[CheckpointError]:
    """The manifests must be whole. Their files' own sums are checked with those files."""
    problems = list(_problems(tree))
    for each in problems:
        each.rows = (0, 0)
    return [locate(each, checkpoint=tree.store.location) for each in problems]


def _problems(tree: Tree) -> Iterator[CheckpointError]:
    def wrong(file: str, message: str) -> CheckpointError:
        return InvalidCheckpointError(message, rule=Rule.ARCHIVE_SUMS, file=file)

    try:
        listed, malformed = listed_sums(read_document(tree.store, SUMS))
    except CheckpointError as error:
        yield error
        return
    chain = _sums_of_chain(tree)
    yield from (wrong(SUMS, f"line {number} is not a digest and a path") for number in malformed[:8])
    required = [*chain] if tree.run().base else [*chain, SPEC]
    for path in required:
        if path not in listed or chain.get(path) not in (None, listed[path]):
            yield wrong(SUMS, f"it has {'the wrong' if path in listed else 'no'} digest for {path}")
    for path in (path for path in listed if path not in chain):
        try:
            if not DOCUMENT.fullmatch(path):
                yield wrong(SUMS, f"it lists {path!r:.200}, which is no file of the archive")
            elif digest(read_document(tree.store, path)) != listed[path]:
                yield wrong(path, f"the file does not match its digest in {SUMS}")
        except CheckpointError as error:
            yield error
