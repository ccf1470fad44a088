"""Put one case to a reader or a writer."""

import shutil
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import Any

from embzarr.checkpoint.tree import Tree
from embzarr.checkpoint.verification import verify
from embzarr.conformance.adapter_process import Failure
from embzarr.conformance.cases.case import ReaderCase, WriterCase
from embzarr.conformance.cases.content import arrays_in, bits_of, entries_in, from_bits
from embzarr.conformance.comparison import check_array, check_checkpoint, check_rows
from embzarr.conformance.reference import read_checkpoint
from embzarr.errors import CheckpointError
from embzarr.format.documents import Json
from embzarr.format.entries import TABLES
from embzarr.storage import open_store

Ask = Callable[[Json], Json]
IGNORABLE = frozenset({"ids", "columns"})
"""Features that are also members of an entry. A reader without one still has to return the rest."""
_ANY_ANSWER = "invalid", "unsupported", "ok"


def write_and_judge(
    case: ReaderCase, folder: Path, ask: Ask, features: Collection[str], validator: bool
) -> None:
    """As `judge_reader`, in an empty folder."""
    if case.earlier:
        write_and_judge(case.earlier, folder, ask, features, validator)
        shutil.rmtree(folder)
    case.write(folder / "checkpoint")
    judge_reader(case, folder / case.path, ask, features, validator)


def judge_reader(case: ReaderCase, path: Path, ask: Ask, features: Collection[str], validator: bool) -> None:
    """Raise a `Failure` unless the reader, which implements `features`, passes. The case is at `path`."""
    whole = ask({"op": "read", "path": str(path)})
    rows = {
        key: ask({"op": "rows", "path": str(path), "key": key, "rows": ids})
        for key, ids in case.row_reads.items()
    }
    if case.outcome == "invalid":
        if case.readers_must_reject or validator:
            expect_status(whole, "read", "invalid")
        else:
            _check_nothing_misread(case, whole)
        for key, reply in rows.items():
            expect_status(reply, "rows", *(["invalid"] if case.readers_must_reject else _ANY_ANSWER))
            _check_rows(case, key, reply)
        _check_lookups(case, path, ask, *_ANY_ANSWER)
    # Before 1.2 the spec did not say that an unsupported base blocks only the entries that need it.
    elif case.outcome == "valid" or (case.blocked and (not case.layout.base or whole["status"] == "ok")):
        _check_values(case, whole, rows, features)
        if case.features <= set(features):
            _check_lookups(case, path, ask, "ok")
    else:
        expect_status(whole, "read", "unsupported")
        for key in rows.keys() & (case.blocked or rows):
            expect_status(rows[key], "rows", "unsupported")


def expect_status(reply: Json, op: str, *statuses: str, rule: str | None = None) -> None:
    if reply["status"] not in statuses:
        reason = f" ({str(reply['message'])[:300]})" if reply.get("message") else ""
        raise Failure(f"{op}: expected {' or '.join(statuses)}, got {reply['status'][:40]}{reason}", rule)


def _check_values(case: ReaderCase, whole: Json, rows: dict[str, Json], features: Collection[str]) -> None:
    lacking = {key for key, used in case.entry_features.items() if used - set(features)}
    blocked = lacking.union(case.blocked)
    sections = ["tables", "dense"] if "dense" in features else ["tables"]
    try:
        expect_status(whole, "read", "ok")
        check_checkpoint(
            case.content, whole.get("checkpoint"), sections, blocked, {*IGNORABLE, "follows"} - set(features)
        )
        for key, reply in rows.items():
            expect_status(reply, "rows", "unsupported" if key in blocked else "ok")
            _check_rows(case, key, reply)
    except Failure as failure:
        failure.rule = "feature-known" if lacking else None
        raise


def _check_rows(case: ReaderCase, key: str, reply: Json) -> None:
    if reply["status"] == "ok":
        values = next(table["values"] for table in case.content["tables"] if table["key"] == key)
        expected = from_bits(values["dtype"], bits_of(values)[rows := case.row_reads[key]])
        check_array(expected, reply.get("values"), f"rows {rows} of {key!r}")


def _check_lookups(case: ReaderCase, path: Path, ask: Ask, *statuses: str) -> None:
    for key, lookup in case.id_lookups.items():
        reply = ask({"op": "find", "path": str(path), "key": key, "ids": lookup["ids"]})
        expect_status(reply, "find", *statuses)
        if reply["status"] == "ok":
            check_rows(lookup["rows"], reply.get("rows"), f"the rows of the ids {lookup['ids']!r:.160}")


def _check_nothing_misread(case: ReaderCase, reply: Json) -> None:
    """Keys and shapes may be what the fault made them, so each array is matched by its bytes alone."""
    expect_status(reply, "read", *_ANY_ANSWER)
    if reply["status"] != "ok":
        return
    if not isinstance(reply.get("checkpoint"), dict):
        raise Failure("read: the reply is ok, but has no checkpoint")
    stored = {array["hex"] for entry in entries_in(case.content) for array in arrays_in(entry)}
    for array in _arrays_within(reply["checkpoint"]):
        if str(array["hex"]).lower() not in stored:
            raise Failure(f"read: returned values that were never stored, of the shape {array.get('shape')}")


def _arrays_within(value: Any) -> Iterator[Json]:
    if isinstance(value, dict) and "hex" in value:
        yield value
    elif isinstance(value, dict | list):
        members = (
            [v for k, v in value.items() if k != "quantized" and not k.startswith("$")]
            if isinstance(value, dict)
            else value
        )
        for member in members:
            yield from _arrays_within(member)


def judge_writer(case: WriterCase, folder: Path, ask: Ask) -> None:
    """Raise a `Failure` unless the writer passes. `folder` is empty."""
    content, path = case.whole_content(), folder / case.paths["path"]
    request = {"op": "write", "checkpoint": content} | {k: str(folder / v) for k, v in case.paths.items()}
    case.prepare(folder)
    before = _snapshot(folder)
    reply = ask(request)
    if changed := _changed(before, folder, path if case.occupant else None):
        raise Failure(f"the checkpoint that was there has been changed, first in {changed}")
    expect_status(reply, "write", "refused" if case.is_refused else "ok")
    if case.is_refused:
        if not case.occupant and (path / "zarr.json").exists():
            raise Failure("write: the reply is refused, but a checkpoint was committed")
        return
    _check_written(content, path)
    if case.base:
        tree = Tree(open_store(path))
        delta = tree.entry(tree.by_key[TABLES, content["tables"][0]["key"]]).own.delta
        if not delta or "weight" not in delta.arrays:
            raise Failure("the first table's weight is stored whole, though most of its rows are the base's")
    if case.twice:
        again = path.with_name("again")
        expect_status(ask(request | {"path": str(again)}), "write", "ok")
        _check_written(content, again)
        if (save_id := _save_id(path)) == _save_id(again):
            raise Failure(f"two saves have the save_id {save_id}")


def _save_id(path: Path) -> str:
    return Tree(open_store(path)).root.save_id


def _check_written(content: Json, path: Path) -> None:
    if problems := verify(path).problems:
        raise Failure("\n".join(map(str, problems[:3])), problems[0].rule)
    try:
        written = read_checkpoint(str(path))
    except CheckpointError as error:
        raise Failure(f"cannot read it back: {error}", error.rule) from None
    check_checkpoint(content, written, ["tables", "dense"])
    # Readers need not return the codes, so the comparison above sees only the values that they stand for.
    encodings = {table["key"]: table["quantized"] for table in written["tables"]}
    for table in content["tables"]:
        wanted, found = table["quantized"], encodings[table["key"]]
        if (wanted and wanted["bits"]) != (found and found["bits"]):
            raise Failure(f"{table['key']!r} is not stored in the encoding that was asked for")
        for part in ("codes", "scale", "bias") if wanted else ():
            check_array(wanted[part], found[part], f"{part} of {table['key']!r}")


def _snapshot(folder: Path) -> dict[Path, bytes]:
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def _changed(before: dict[Path, bytes], folder: Path, closed: Path | None) -> Path | None:
    """The first file that is not as it was, or is new in the folder `closed`."""
    changed = [file for file, data in before.items() if not file.is_file() or file.read_bytes() != data]
    changed += _snapshot(closed).keys() - before.keys() if closed else ()
    return min(changed).relative_to(folder) if changed else None
