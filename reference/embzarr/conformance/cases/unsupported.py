"""Checkpoints from the future. They may be fine, so a reader must not call them invalid, nor read them."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

from embzarr.conformance.cases.case import USER, ReaderCase, manifest_file
from embzarr.conformance.cases.content import basic, dense, key_of
from embzarr.conformance.cases.deltas import on_base
from embzarr.conformance.cases.encoder import BASE, DROP, Delta, Edits, Layout, full_path
from embzarr.conformance.cases.job_state import with_state

_LATER = {"required_features": ["from_a_later_version"]}
_KNOWN = ["rowwise_quantized", "slot_rows", "from_base"]
_NODES = {"the-root": ("",), "a-table": (USER, key_of("user")), "a-dense-entry": ("dense/bias", "bias")}
# What a feature may do to the rest of a manifest.
_OTHER_FIELDS: dict[str, Edits] = {
    "no-children": {"children": DROP},
    "children-as-a-list": {"children": ["weight"]},
    "another-type": {"dtype": "float8_e4m3"},
    "another-shape": {"shape": [None, 4, 2]},
    "another-key": {"key": 7, "save_id": 7},
    "another-optimizer": {"optimizer": "elsewhere"},
}


def cases() -> Iterator[ReaderCase]:
    for variant, version in {"next": "2.0", "two-digits": "10.0", "zero": "0.9"}.items():
        yield _version(variant, Layout(version=version))
    other_fields = {"": {"children": DROP, "save_id": 7}}
    yield _version("with-other-fields", Layout(version="2.1", edits=other_fields))

    yield _feature("on-the-root", "", _LATER)
    yield _feature("on-the-root-with-other-fields", "", _LATER | {"children": DROP})
    yield _feature("on-a-table", USER, _LATER, key_of("user"))
    reshaped = _LATER | {"encoding": {"type": "delta"}, "sharding": DROP, "children": {}}
    yield _feature("on-a-table-with-other-fields", USER, reshaped, key_of("user"))
    yield _feature("on-a-dense-entry", "dense/bias", _LATER, "bias")
    for (place, (node, *blocked)), known in product(_NODES.items(), _KNOWN):
        name = known.replace("_", "-")
        after = {"required_features": [known, "from_a_later_version"]}
        yield _feature(f"after-{name}-on-{place}", node, after, *blocked)
        if not node or (node != USER and known != "from_base"):
            yield _feature(f"{name}-on-{place}", node, {"required_features": [known]}, *blocked)
    for (place, (node, *blocked)), (variant, edits) in product(_NODES.items(), _OTHER_FIELDS.items()):
        yield _feature(f"on-{place}-with-{variant}", node, {**_LATER, **edits}, *blocked)
    between = {"required_features": ["slot_rows", "from_a_later_version", "rowwise_quantized"]}
    yield _feature("between-known-ones", USER, between, key_of("user"))
    yield from _features_of_1_2()
    yield from _in_other_places()


def _in_other_places() -> Iterator[ReaderCase]:
    user = key_of("user")
    for variant, name in {"in-capitals": "FROM_BASE", "named-as-an-option": "zstd"}.items():
        case = _feature(variant, USER, {"required_features": [name]}, user)
        yield replace(case, layout=replace(case.layout, version="1.2"))

    case = _feature("not-on-its-index-item", USER, _LATER, user)
    edits = {**case.layout.edits, "tables": {"entries[0].required_features": ["slot_rows"]}}
    yield replace(case, layout=Layout(version="1.1", edits=edits))

    for variant, name in {
        "on-a-state-entry": "from_a_later_version",
        "slot-rows-on-a-state-entry": "slot_rows",
    }.items():
        case = _feature(variant, "state/n-0", {"required_features": [name]}, "state:ema/weight")
        yield replace(case, content=with_state(), layout=replace(case.layout, version="1.1"))

    case = _feature("on-the-bases-root", BASE, _LATER, user)
    yield replace(case, layout=replace(case.layout, **on_base(basic(), {user: Delta(["weight"])})))


def _features_of_1_2() -> Iterator[ReaderCase]:
    """They are unknown in an earlier version, and on a node that they are not meant for."""
    for feature, place, versions in (
        ("spare_rows", "a-table", ["1.0", "1.1"]),
        ("spare_rows", "a-dense-entry", ["1.2"]),
        ("spare_rows", "the-root", ["1.2"]),
        ("follows", "a-dense-entry", ["1.0", "1.1"]),
        ("extended_state", "a-table", ["1.0", "1.1"]),
        ("extended_state", "a-dense-entry", ["1.0", "1.1"]),
        ("extended_state", "the-root", ["1.2"]),
    ):
        node, *blocked = _NODES[place]
        for version in versions:
            variant = f"{feature.replace('_', '-')}-on-{place}-in-{version}"
            case = _feature(variant, node, {"required_features": [feature]}, *blocked)
            yield replace(case, layout=replace(case.layout, version=version))


def _version(variant: str, layout: Layout) -> ReaderCase:
    return ReaderCase(
        "version-major", variant, basic(), layout, "unsupported", "zarr.json", full_path("version")
    )


def _feature(variant: str, node: str, edits: Edits, *blocked: str) -> ReaderCase:
    content = basic() | {"dense": [dense("bias", (3,)), dense("gain", ())] if "dense" in node else []}
    place = manifest_file(node), full_path("required_features")
    layout = Layout(edits={node: edits}, version="1.1" if "from-base" in variant else "1.0")
    return ReaderCase("feature-known", variant, content, layout, "unsupported", *place, blocked=blocked)
