"""Tell a source's tables, dense tensors, optimizers and other values apart."""

import re
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass

from embzarr.checkpoint.pairing import Catalog
from embzarr.errors import UnsupportedError, UsageError
from embzarr.foreign.contents import MAX_PLAIN_ELEMENTS, Copies, KeyPath, Leaves, SourceContents, dotted
from embzarr.foreign.id_maps import id_map_leaves
from embzarr.foreign.importing.options import ImportOptions, ImportReport
from embzarr.format import dtypes
from embzarr.format.names import matches, short_name
from embzarr.messages import listed

STATE, GROUPS = "state", "param_groups"
MODEL_NAMES = ("model", "state_dict", "model_state_dict", "model_state", "module", "net")
"""The keys under which people keep a model's state dict."""
_AVERAGE = re.compile(r"(?<![a-z])(ema|swa|avg|average[ds]?)(?![a-z])", re.IGNORECASE)
_WRAPPERS = re.compile(
    r"(?<![^.])(_dmp_wrapped_module(\.module)?|_orig_mod|_checkpoint_wrapped_module|_fsdp_wrapped_module)\."
)
_TABLE = r"(?P<path>(?:.*\.)?(?:embedding_bags|embeddings)\.[^.]+\.)"
_MODULE = r"(?P<path>|.*?\.)"
# Such a table looks ordinary, and only other state gives it away, by sharing its path or naming it.
_SPECIAL_TABLES = {
    "a managed-collision table is supported only in one module with its whole id map": re.compile(
        _MODULE + r"(?:_managed_collision_(?:.*modules\.(?P<name>[^.]+))?|_mch_|_hash_zch_)"
    ),
    "ITEP tables are not supported, as their rows are physical slots": re.compile(
        _MODULE + r"(?:_itep_module\.|(?P<name>[^.]+)_itp_(?:address_lookup|row_util)$)"
    ),
    "virtual and SSD tables are supported only with their int64 weight_id": re.compile(
        _TABLE + r"(?:weight_id|bucket|metadata)$"
    ),
    "quantized tables are not supported, as their values are codes": re.compile(
        _TABLE + r"weight_q(?:scale|bias)"
    ),
}


@dataclass(frozen=True)
class Sections:
    """A source's leaves, by where they go in the checkpoint."""

    paths: list[KeyPath]
    """All that `skip=` has not left out, imported or not."""
    models: set[KeyPath]
    """The state dicts whose tensors become entries."""
    imported: dict[KeyPath, str]
    """The key of each table and dense tensor."""
    keys: set[str]
    """The key of everything outside the optimizers, imported or not."""
    tables: dict[str, Copies]
    dense: dict[str, Copies]
    id_maps: dict[str, dict[str, KeyPath]]
    """The buffers of each managed-collision table's module, by the table's key and their names."""
    virtual: dict[str, dict[str, KeyPath]]
    """Likewise, what each virtual table has beside its weight."""
    optimizers: dict[KeyPath, list[KeyPath]]
    """The leaves of each optimizer, by its path."""
    extra_state: dict[str, Leaves]
    others: Leaves
    """What goes into the metadata."""
    objects: dict[str, Leaves]
    """What becomes job state, by its name. Most of it is in `others` too."""


def classify(contents: SourceContents, options: ImportOptions, report: ImportReport) -> Sections:
    not_skipped = _not_skipped(list(contents.leaves), options.skip, report)
    paths = not_skipped
    table_paths = _named_tables(contents, paths, options.tables) or _recognised_tables(contents, paths)
    table_paths = list(dict.fromkeys(table_paths + _marked_tables(contents, paths, options.as_tables)))
    models = {path[:-1] for path in table_paths} or _likeliest_models(contents, paths)
    if not options.tables and (trained := {each for each in models if not _AVERAGE.search(dotted(each))}):
        models, table_paths = trained, [path for path in table_paths if path[:-1] in trained]
    id_maps = id_map_leaves(contents.leaves)
    virtual = {path: found for path in table_paths if (found := _beside_virtual_table(contents, path, paths))}
    in_id_maps = {path for buffers in (*id_maps.values(), *virtual.values()) for path in buffers.values()}
    _refuse_skipped_id_maps(table_paths, id_maps, set(paths))
    plain_tables = [path for path in table_paths if path not in id_maps and path not in virtual]
    _refuse_special(plain_tables, [path for path in contents.leaves if path not in in_id_maps])
    paths = [path for path in paths if path not in in_id_maps or path[:-1] not in models]
    optimizers, paths = _split_optimizers(paths, models)
    keys = _keys(paths, models, report)
    tables = {path: _load_table(contents, path) for path in table_paths}
    rest = {}
    for path in paths:
        if path not in tables and options.tables:
            report.notes.add(dotted(path), "left out, as tables= imports nothing else")
        elif path not in tables:
            rest[path] = contents.load(path)
    dense, extra_state, others = _split_rest(rest, keys, models)
    _refuse_shared_keys([*tables, *dense], keys)
    if len(models) > 1:
        for path in tables or dense:
            report.notes.add(keys[path], "several state dicts are models, so keys begin with their names")
    if not tables and (matrices := [path for path in dense if _is_matrix(dense[path])]):
        largest = keys[max(matrices, key=lambda path: dense[path].first.size)]
        report.notes.add(
            largest,
            f"no key is a TorchRec table's, so it is dense; as_tables={[largest]!r} makes it a table",
        )
    if options.name and len(tables) != 1:
        raise UsageError(f"name= needs a single table, and there are {len(tables)}; choose one with tables=")
    if (contents.ids or options.ids_file is not None) and not tables:
        choices = " or ".join(f"tables={[key]!r}" for key in [keys[path] for path in dense][:8])
        raise UsageError(f"name the table that has the ids: {choices}", file=contents.index_file)
    return Sections(
        paths=not_skipped,
        models=models,
        imported={path: keys[path] for path in (*tables, *dense)},
        keys=set(keys.values()),
        tables={keys[path]: copies for path, copies in tables.items()},
        dense={keys[path]: copies for path, copies in dense.items()},
        id_maps={keys[path]: id_maps[path] for path in tables if path in id_maps},
        virtual={keys[path]: leaves for path, leaves in virtual.items()},
        optimizers=optimizers,
        extra_state=extra_state,
        others={path: copies for path, copies in others.items() if _fits_metadata(copies)},
        objects=_objects(
            {p: each for p, each in others.items() if p[:-1] not in optimizers or p[-1] != STATE}, models
        ),
    )


def _not_skipped(paths: list[KeyPath], patterns: Iterable[str], report: ImportReport) -> list[KeyPath]:
    for pattern in patterns:
        kept = []
        for path in paths:
            name = dotted(path)
            if matches(name, pattern):
                report.notes.add(name, "left out by skip=")
            else:
                kept.append(path)
        if len(kept) == len(paths):
            raise UsageError(f"skip={[pattern]!r} matches none of {listed(list(map(dotted, paths)))}")
        paths = kept
    return paths


def _named_tables(contents: SourceContents, paths: list[KeyPath], names: Collection[str]) -> list[KeyPath]:
    if not names:
        return []
    by_name = {dotted(path): path for path in paths}
    # An optimizer that has no state for a table leaves an empty dict under the table's key.
    stateless = {path for path in paths if path[-2:-1] == (STATE,) and not _holds_array(contents, path)}
    last_parts = [(str(path[-1]), name) for name, path in by_name.items() if path not in stateless]
    short_names = dict.fromkeys(last_parts + [(short_name(last), name) for last, name in last_parts])
    catalog = Catalog("source tensor", by_name, by_name.__getitem__, short_names=short_names)
    return list(dict.fromkeys(catalog[name] for name in names))


def _holds_array(contents: SourceContents, path: KeyPath) -> bool:
    try:
        return contents.load(path).is_array
    except UnsupportedError:
        return False


def _recognised_tables(contents: SourceContents, paths: list[KeyPath]) -> list[KeyPath]:
    if len(paths) == 1 and (contents.table_name or _matrices(contents, paths)):
        return paths
    return [path for path in paths if _has_table_key(path) and _is_matrix(contents.load(path))]


def _marked_tables(contents: SourceContents, paths: list[KeyPath], patterns: Iterable[str]) -> list[KeyPath]:
    """A pattern may leave out the names above the state dict, and wrappers' prefixes."""
    marked, matrices = [], _matrices(contents, paths) if patterns else []
    for pattern in patterns:
        names = {
            path: (dotted(path), without_wrappers(str(path[-1])).removeprefix("module.")) for path in matrices
        }
        if not (found := [path for path in matrices if any(matches(name, pattern) for name in names[path])]):
            known = listed(list(map(dotted, matrices)))
            raise UsageError(f"as_tables={[pattern]!r} matches none of the matrices {known}")
        marked += found
    return marked


def _matrices(contents: SourceContents, paths: list[KeyPath]) -> list[KeyPath]:
    outside = (path for path in paths if _optimizer_of(path, set()) is None)
    return [path for path in outside if _holds_array(contents, path) and _is_matrix(contents.load(path))]


def _likeliest_models(contents: SourceContents, paths: list[KeyPath]) -> set[KeyPath]:
    """Of the dicts that hold weights, the one that is named as a model is, or else all the outermost."""
    outside = (
        path for path in paths if _optimizer_of(path, set()) is None and "_extra_state" not in dotted(path)
    )
    tensors = [path for path in outside if _holds_array(contents, path)]
    holders = {path[:-1] for path in tensors if contents.load(path).could_be_weights}
    holders = holders or {path[:-1] for path in tensors}
    if not holders:
        has = f"has no tensor among {listed(list(map(dotted, paths)), 20)}" if paths else "is empty"
        raise UsageError(f"the source {has}", file=contents.index_file)
    named = {
        each for each in holders if each and each[-1] in MODEL_NAMES and not _AVERAGE.search(dotted(each))
    }
    return named or {each for each in holders if len(each) == min(map(len, holders))}


def _has_table_key(path: KeyPath) -> bool:
    return isinstance(path[-1], str) and short_name(path[-1]) != path[-1]


def _is_matrix(copies: Copies) -> bool:
    return copies.is_array and len(copies.first.tensor_shape) == 2


def _beside_virtual_table(
    contents: SourceContents, table: KeyPath, paths: list[KeyPath]
) -> dict[str, KeyPath]:
    def beside(name: str) -> KeyPath:
        return (*table[:-1], str(table[-1]).removesuffix("weight") + name)

    ids = beside("weight_id")
    if ids not in contents.leaves or ids not in paths or not _has_table_key(table):
        return {}
    if not _holds_array(contents, ids) or contents.load(ids).first.dtype != "int64":
        return {}
    return {name: beside(name) for name in ("weight_id", "bucket", "metadata") if beside(name) in paths}


def _refuse_skipped_id_maps(
    tables: Iterable[KeyPath], id_maps: dict[KeyPath, dict[str, KeyPath]], kept: set[KeyPath]
) -> None:
    for table in tables:
        if not kept.issuperset(id_maps.get(table, {}).values()):
            message = "a managed-collision table's rows mean nothing without its id map; skip the table too"
            raise UsageError(message, table=dotted(table))


def _refuse_special(tables: Iterable[KeyPath], leaves: Iterable[KeyPath]) -> None:
    signs = {}
    for leaf in map(dotted, leaves):
        for refusal, pattern in _SPECIAL_TABLES.items():
            if match := pattern.match(leaf):
                signs[match["path"], match.groupdict().get("name")] = f"{refusal} (the source has {leaf!r})"
    for table in map(dotted, tables):
        for (path, name), refusal in signs.items():
            if table.startswith(path) or name == short_name(table):
                raise UnsupportedError(f"{refusal}; tables= imports the model's other tables", table=table)


def _load_table(contents: SourceContents, path: KeyPath) -> Copies:
    copies = contents.load(path)
    if not _is_matrix(copies):
        found = f"has the shape {copies.first.tensor_shape}" if copies.is_array else "is not a tensor"
        raise UsageError(f"a table has the shape [rows, dim], and this {found}", table=dotted(path))
    dtype = copies.first.dtype
    if _has_table_key(path) and dtype not in dtypes.FLOATS:
        message = f"quantized tables are not supported, and this one holds {dtype} codes"
        raise UnsupportedError(message, table=dotted(path))
    return copies


def _split_optimizers(
    paths: list[KeyPath], models: set[KeyPath]
) -> tuple[dict[KeyPath, list[KeyPath]], list[KeyPath]]:
    """The leaves of each optimizer, and all other leaves."""
    optimizers: dict[KeyPath, list[KeyPath]] = {}
    rest = []
    for path in paths:
        optimizer = _optimizer_of(path, models)
        if optimizer is None:
            rest.append(path)
        else:
            optimizers.setdefault(optimizer, []).append(path)
    return optimizers, rest


def _optimizer_of(path: KeyPath, models: set[KeyPath]) -> KeyPath | None:
    for depth, part in enumerate(path[:-1]):
        if str(part).endswith("_extra_state"):
            break
        per_parameter = part == STATE and (depth + 2 < len(path) or _has_table_key(path))
        prefix = path[: depth + 1]
        if (per_parameter or part == GROUPS) and not any(model[: depth + 1] == prefix for model in models):
            return path[:depth]
    return None


def without_wrappers(key: str) -> str:
    return _WRAPPERS.sub("", key)


def _keys(paths: list[KeyPath], models: set[KeyPath], report: ImportReport) -> dict[KeyPath, str]:
    """A key leaves out the start of its path that all the models share."""
    root = next(iter(models))
    while any(model[: len(root)] != root for model in models):
        root = root[:-1]
    keys = {}
    for path in paths:
        below = path[len(root) :] if path[: len(root)] == root else path
        keys[path] = without_wrappers(dotted(below))
    in_modules = [path for path in paths if path[:-1] in models and "." in keys[path]]
    if all(keys[path].startswith("module.") for path in in_modules):
        for path in in_modules:
            keys[path] = keys[path].removeprefix("module.")
            report.notes.add(keys[path], "DistributedDataParallel's prefix 'module.' was removed")
    return keys


def _split_rest(
    leaves: Leaves, keys: dict[KeyPath, str], models: set[KeyPath]
) -> tuple[Leaves, dict[str, Leaves], Leaves]:
    """The models' dense tensors, their extra state by its key, and all that lies outside them."""
    dense, others = {}, {}
    extra_state: dict[str, Leaves] = {}
    for path, copies in leaves.items():
        depth = next((n for n, part in enumerate(path, 1) if str(part).endswith("_extra_state")), 0)
        if depth and path[: depth - 1] in models:
            key = keys[path].removesuffix(f".{dotted(path[depth:])}")
            extra_state.setdefault(key, {})[path[depth:]] = copies
        elif copies.is_array and path[:-1] in models:
            dense[path] = copies
        else:
            others[path] = copies
    return dense, extra_state, others


def _fits_metadata(copies: Copies) -> bool:
    if not copies.is_array:
        return True
    is_small = all(copy.size <= MAX_PLAIN_ELEMENTS for copy in copies.values())
    return not copies.could_be_weights or (is_small and copies.differing_rank is not None)


def _objects(leaves: Leaves, models: set[KeyPath]) -> dict[str, Leaves]:
    """An object is named by the first key at which its path leaves those of the models."""
    above = {model[:depth] for model in models for depth in range(len(model) + 1)}
    objects: dict[KeyPath, Leaves] = {}
    for path, copies in leaves.items():
        depth = next((n for n in range(1, len(path)) if path[:n] not in above), len(path))
        if depth < len(path) or not _fits_metadata(copies):
            objects.setdefault(path[:depth], {})[path[depth:]] = copies
    uses = Counter(path[-1] for path in objects)
    return {str(path[-1]) if uses[path[-1]] == 1 else dotted(path): each for path, each in objects.items()}


def _refuse_shared_keys(paths: list[KeyPath], keys: dict[KeyPath, str]) -> None:
    owners: dict[str, KeyPath] = {}
    for path in paths:
        if owners.setdefault(keys[path], path) != path:
            message = f"another tensor also gets the key {keys[path]!r}; leave one out with skip="
            raise UnsupportedError(message, table=dotted(path))
