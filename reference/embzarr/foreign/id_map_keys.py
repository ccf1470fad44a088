"""Where TorchRec's managed-collision modules keep their id maps in a state dict."""

import re
from collections.abc import Iterable

from embzarr.foreign.contents import KeyPath
from embzarr.format.row_space import RAW_IDS, ROWS

SORTED_PREFIX = "_mch_"
"""Starts the buffers of a sorted map. The rest is the array's name, but for those in `SORTED_BUFFERS`."""
SORTED_BUFFERS = {RAW_IDS: "_mch_sorted_raw_ids", ROWS: "_mch_remapped_ids_mapping"}
HASHED_BUFFERS = {RAW_IDS: "_hash_zch_identities", "metadata": "_hash_zch_metadata"}
RUNTIME_META_BUFFER, RUNTIME_META = "_hash_zch_runtime_meta", "runtime_meta_"
ITERATION, SEGMENTS, BUCKETS = "_current_iter_tensor", "_output_segments_tensor", "_hash_zch_bucket"

_MODULES = "_managed_collision_collection._managed_collision_modules."
_TABLE = re.compile(r"(|.*\.)_embedding_module\.(?:embedding_bags|embeddings)\.([^.]+)\.weight", re.DOTALL)
_BUFFER = re.compile(rf"((?:.*\.)?{re.escape(_MODULES)}[^.]+\.)(.+)", re.DOTALL)


def module_prefix(table_key: str) -> str | None:
    """What the keys of a table's id map would start with."""
    match = _TABLE.fullmatch(table_key)
    return match and f"{match[1]}{_MODULES}{match[2]}."


def id_map_leaves(paths: Iterable[KeyPath]) -> dict[KeyPath, dict[str, KeyPath]]:
    """For each table that has a map of a known scheme, its module's buffers by name."""
    modules: dict[KeyPath, dict[str, KeyPath]] = {}
    tables = {}
    for path in paths:
        if match := _BUFFER.fullmatch(str(path[-1])):
            modules.setdefault((*path[:-1], match[1]), {})[match[2]] = path
        elif prefix := module_prefix(str(path[-1])):
            tables[path] = (*path[:-1], prefix)
    found = {table: modules.get(module, {}) for table, module in tables.items()}
    return {
        table: buffers
        for table, buffers in found.items()
        if HASHED_BUFFERS[RAW_IDS] in buffers or buffers.keys() >= set(SORTED_BUFFERS.values())
    }
