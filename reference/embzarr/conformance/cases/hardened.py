"""What a `hardened` reader has to refuse: ways out of the checkpoint, and input past a limit."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from embzarr.conformance.cases.case import USER, ReaderCase, invalid, manifest_file
from embzarr.conformance.cases.content import basic, checkpoint, dense, sorted_id_map
from embzarr.conformance.cases.job_state import with_state

HARDENED_RULES = frozenset({"base-path", "limit-size", "limit-depth", "limit-count", "limit-chunk"})


def cases(others: Iterable[ReaderCase]) -> Iterator[ReaderCase]:
    """Any reader may read the `others` of these rules, so each has a stricter twin."""
    broken = [case for case in others if case.outcome == "invalid" and case.rule in HARDENED_RULES]
    for case in [*broken, *_ways_out()]:
        variant = f"{case.variant}-hardened"
        yield replace(case, variant=variant, needs=("hardened",), readers_must_reject=True, rows_at_fault={})


def _ways_out() -> Iterator[ReaderCase]:
    """Each leads to a sound node beside the checkpoint, within the case's own folder."""
    rule, first, table = "name-safe", "entries[0].folder", manifest_file(USER)
    out, far_out = "../../outside", "../../../../outside"
    yield invalid(rule, "table-outside", "tables/zarr.json", first, folders={"user": out})
    yield invalid(
        rule, "table-outside-by-a-detour", "tables/zarr.json", first, folders={"user": f"item/../{out}"}
    )
    with_dense = checkpoint(dense=[dense("bias", (3,))])
    yield invalid(rule, "dense-outside", "dense/zarr.json", first, with_dense, folders={"bias": out})
    folders = {"state:ema/weight": out}
    yield invalid(
        rule, "state-outside", "state/zarr.json", first, with_state(), folders=folders, version="1.1"
    )
    yield invalid(rule, "slot-outside", table, "optimizer.slots.sum.folder", folders={"sum": far_out})
    id_map = sorted_id_map()
    id_map["arrays"][far_out] = id_map["arrays"].pop("counts")
    yield invalid(rule, "id-map-array-outside", table, "row_space.arrays", basic(id_map=id_map))
