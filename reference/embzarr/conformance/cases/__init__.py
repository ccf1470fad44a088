"""The cases. Nothing here uses the package's reader or writer, so no bug can hide by being on both sides."""

from collections.abc import Sequence
from functools import cache

from embzarr.conformance.cases import (
    archives,
    corners,
    damage,
    deltas,
    extended_deltas,
    followers,
    hardened,
    invalid_arrays,
    invalid_chunks,
    invalid_entries,
    invalid_json,
    invalid_tree,
    job_state,
    keyed_rows,
    ordinary,
    spare_rows,
    table_ids,
    unsupported,
    valid_contents,
    valid_layouts,
    written_deltas,
)
from embzarr.conformance.cases.case import ReaderCase, WriterCase, valid
from embzarr.conformance.cases.content import basic, checkpoint, table

FEATURES = (
    "dense",
    "float16",
    "bfloat16",
    "zstd",
    "blosc",
    "rowwise_quantized",
    "slot_rows",
    "state",
    "index_features",
    "ids",
    "from_base",
    "spare_rows",
    "follows",
    "extended_state",
    "uint64_ids",
    "columns",
    "extended_delta",
    "archive",
    "deltas",
    "hardened",
)

RULES_WITHOUT_CASES = {
    "commit-order": "a finished checkpoint does not show in which order its files became durable",
    "commit-exclusive": "it takes a race between saves, which the protocol cannot force",
    "delete-order": "a deletion leaves nothing to look at",
    "delete-own": "it binds managers, which the protocol does not drive",
    "clear-failed": "it binds whatever clears a failed save, not readers or writers",
    "rewrite-minor": "it binds tools that rewrite checkpoints, not readers or writers",
    "version-minor": "it binds later versions of the format, and writers that add fields of their own",
    "complete-values": "it binds later versions of the format",
    "load-blocks": "it binds loaders, and the test vectors cover it",
    "load-routing": "it binds loaders, and the test vectors cover it",
    "load-resume": "it binds loaders, which the protocol does not drive",
    "load-follows": "it binds loaders, which the protocol does not drive",
    "write-advice": "it is advice, and the cases of other rules show that readers do not rely on it",
    "draft-advice": "it is advice",
    "verify-unchecked": "it is advice",
    "read-hardened": "its cases end in `-hardened`, and are listed under the rules that they break",
}


@cache
def reader_cases() -> Sequence[ReaderCase]:
    invalid = (invalid_json, invalid_tree, invalid_entries, invalid_arrays, invalid_chunks)
    additions = (job_state, table_ids, deltas, spare_rows, followers, keyed_rows, extended_deltas, archives)
    modules = (valid_contents, valid_layouts, unsupported, *invalid, *additions, damage, ordinary, corners)
    cases = [case for module in modules for case in module.cases()]
    return cases + list(hardened.cases(cases))


@cache
def writer_cases() -> Sequence[WriterCase]:
    rule, other = "commit-immutable", checkpoint(table("other"), step=200)
    contents = list(valid_contents.cases())
    for module in (job_state, table_ids, spare_rows, followers, keyed_rows, ordinary):
        contents += module.valid_contents()
    return [
        *(WriterCase(case.rule, case.variant, case.content) for case in contents),
        WriterCase("save-id", "same-content-twice", basic(), twice=True),
        # Two files of the advised 64 MiB, and a part of a third that ends within a chunk.
        WriterCase("array-file-list", "large-table", checkpoint(), large_shape=(2**19 + 1001, 64)),
        WriterCase(rule, "other-tables", other, valid(rule, "occupant")),
        WriterCase(rule, "same-content", basic(), valid(rule, "occupant")),
        WriterCase(rule, "later-version", other, valid(rule, "occupant", version="2.0")),
        *written_deltas.cases(),
    ]
