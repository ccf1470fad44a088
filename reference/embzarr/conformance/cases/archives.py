"""Archives, and what a rewritten copy records of itself, from format 1.2."""

import hashlib
from collections.abc import Callable, Iterator
from dataclasses import replace

from embzarr.conformance.cases.case import ReaderCase, invalid, valid
from embzarr.conformance.cases.content import Json, key_of
from embzarr.conformance.cases.encoder import Files
from embzarr.conformance.cases.invalid_tree import changing, removing

_SUMS, _SPEC = "SHA256SUMS", "SPEC.md"


def _archive(damage: Callable[[Files], object] = len) -> Json:
    def add_documents(files: Files) -> None:
        files |= {_SPEC: b"# The embzarr format\n", "schema/1.2/root.json": b"{}\n"}
        lines = (f"{hashlib.sha256(data).hexdigest()}  {path}\n" for path, data in sorted(files.items()))
        files[_SUMS] = "".join(lines).encode()
        damage(files)

    edits = {"run": {"archive": True}}
    return {"version": "1.2", "whole_file_digests": True, "edits": edits, "afterwards": add_documents}


def cases() -> Iterator[ReaderCase]:
    rule = "archive-sums"
    yield valid(rule, "sound", **_archive())
    yield valid(rule, "flag-in-1.1", version="1.1", edits={"run": {"archive": True}})
    faults: dict[str, tuple[str, Callable[[Files], object]]] = {
        "no-sums": (_SUMS, removing(_SUMS)),
        "no-spec": (_SPEC, removing(_SPEC)),
        "changed-spec": (_SPEC, changing(_SPEC, bytes.upper)),
        "root-not-listed": (_SUMS, changing(_SUMS, lambda sums: b"".join(sums.splitlines(True)[:-1]))),
        "malformed-line": (_SUMS, changing(_SUMS, lambda sums: sums + b"the end\n")),
    }
    for variant, (file, damage) in faults.items():
        yield replace(invalid(rule, variant, file, **_archive(damage)), needs=("archive",))

    source = {"save_id": "0" * 32, "sha256": "0" * 64, "operation": "repair"}
    lost = [{"key": key_of("user"), "part": "optimizer", "rows": [[2, 4], [8, 9]]}]
    yield valid(
        "read-unknown-fields", "salvaged", version="1.2", edits={"run": {"source": source, "lost": lost}}
    )
