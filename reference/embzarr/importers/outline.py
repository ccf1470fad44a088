"""Tell tables, dense tensors, optimizers and other values apart, whatever the top-level keys are."""

from collections import defaultdict
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from itertools import takewhile

from embzarr.checkpoint.catalog import Catalog
from embzarr.errors import CheckpointError, UnsupportedError, UsageError
from embzarr.format import dtypes
from embzarr.format.names import short_name
from embzarr.importers import keys
from embzarr.importers.options import ImportOptions
from embzarr.importers.readers.contents import Contents, Copies, Path, dotted
from embzarr.importers.readers.single_files import NPY
from embzarr.importers.readers.tensors import Tensor
from embzarr.importers.report import ImportReport
from embzarr.messages import listed

STATE, GROUPS = "state", "param_groups"
_SMALL_ELEMENTS = 2**14


@dataclass
class Outline:
    keys: dict[Path, str] = field(default_factory=dict)
    """The key of every table and dense tensor in the source, imported or not."""
    tables: dict[str, Copies] = field(default_factory=dict)
    dense: dict[str, Copies] = field(default_factory=dict)
    optimizers: dict[Path, list[Path]] = field(default_factory=dict)
    """The leaves of each optimizer, by its path."""
    extra_state: dict[str, dict[Path, Copies]] = field(default_factory=dict)
    others: dict[Path, Copies] = field(default_factory=dict)


def load_leaf(contents: Contents, path: Path) -> Copies:
    try:
        return contents.leaves[path]()
    except CheckpointError as error:
        if isinstance(error, UnsupportedError):
            error.message += "; --skip with this name leaves it out"
        error.table = dotted(path)
        raise


def is_tensor(copies: Copies) -> bool:
    return all(isinstance(copy, Tensor) for copy in copies.values())


def first_copy(copies: Copies) -> Tensor:
    tensor: Tensor = copies[min(copies)]
    return tensor


def outline_of(contents: Contents, options: ImportOptions, report: ImportReport) -> Outline:
    paths = _not_skipped(list(contents.leaves), options, report)
    tables = _find_tables(contents, paths, options)
    keys.refuse_special(tables, contents.leaves)
    holders = {path[:-1] for path in tables}
    flattened = {path[:-1] for path in paths if str(path[-1]).startswith(f"{GROUPS}.")} - holders
    outline, rest = Outline(), []
    for path in paths:
        optimizer = path[:-1] if path[:-1] in flattened else _optimizer_of(path, holders)
        if optimizer is not None:
            outline.optimizers.setdefault(optimizer, []).append(path)
        else:
            rest.append(path)
    outline.keys = _keys(rest, holders, report)
    for path in tables:
        _add(outline.tables, outline, path, _table(contents, path))
    chosen = set(tables)
    rest = [path for path in rest if path not in chosen]
    if options.tables:
        for path in rest:
            report.notes.add(dotted(path), "left out, as --table imports nothing else")
    else:
        _sort_the_rest(outline, {path: load_leaf(contents, path) for path in rest}, holders, report)
    for path in tables if len(holders) > 1 else ():
        report.warnings.add(
            outline.keys[path], "several state dicts hold tables, so keys begin with their names"
        )
    return outline


def _not_skipped(paths: list[Path], options: ImportOptions, report: ImportReport) -> list[Path]:
    for pattern in options.skip:
        skipped = dict.fromkeys(path for path in paths if _matches(dotted(path), pattern))
        if not skipped:
            raise UsageError(f"--skip {pattern!r} matches none of {listed(list(map(dotted, paths)))}")
        for path in skipped:
            report.notes.add(dotted(path), "left out by --skip")
        paths = [path for path in paths if path not in skipped]
    return paths


def _matches(name: str, pattern: str) -> bool:
    return name == pattern or fnmatchcase(name, pattern) or fnmatchcase(name, f"{pattern}.*")


def _find_tables(contents: Contents, paths: list[Path], options: ImportOptions) -> list[Path]:
    by_name = {dotted(path): path for path in paths}
    if options.tables:
        # An optimizer that has no state for a table leaves an empty dict under the table's key.
        stateless = {p for p in paths if p[-2:-1] == (STATE,) and not is_tensor(load_leaf(contents, p))}
        named = [(str(path[-1]), name) for name, path in by_name.items() if path not in stateless]
        short = dict.fromkeys([*named, *((short_name(last), name) for last, name in named)])
        catalog = Catalog("source tensor", by_name, by_name.__getitem__, short_names=short)
        return list(dict.fromkeys(catalog[name] for name in options.tables))
    if len(paths) == 1 and (contents.tool == NPY or not keys.is_table_key(paths[0][-1])):
        return paths
    if tables := [p for p in paths if keys.is_table_key(p[-1]) and _is_matrix(load_leaf(contents, p))]:
        return tables
    raise UsageError(
        "no key looks like a TorchRec table's, so name the tables with --table; "
        f"the source has {listed(list(by_name), 20) or 'nothing'}",
        file=contents.index_file,
    )


def _is_matrix(copies: Copies) -> bool:
    return is_tensor(copies) and len(first_copy(copies).shape) == 2


def _table(contents: Contents, path: Path) -> Copies:
    copies = load_leaf(contents, path)
    if not _is_matrix(copies):
        found = f"has the shape {first_copy(copies).shape}" if is_tensor(copies) else "is not a tensor"
        raise UsageError(f"a table has the shape [rows, dim], and this {found}", table=dotted(path))
    if keys.is_table_key(path[-1]) and (dtype := first_copy(copies).dtype) not in dtypes.FLOATS:
        message = f"quantized tables are not supported, and this one holds {dtype} codes"
        raise UnsupportedError(message, table=dotted(path))
    return copies


def _optimizer_of(path: Path, holders: set[Path]) -> Path | None:
    for depth, part in enumerate(path[:-1]):
        if str(part).endswith("_extra_state"):
            break
        per_parameter = part == STATE and (depth + 2 < len(path) or keys.is_table_key(path[-1]))
        if (per_parameter or part == GROUPS) and all(h[: depth + 1] != path[: depth + 1] for h in holders):
            return path[:depth]
    return None


def _keys(paths: list[Path], holders: set[Path], report: ImportReport) -> dict[Path, str]:
    shared = takewhile(lambda parts: len(set(parts)) == 1, zip(*holders, strict=False))
    root = tuple(parts[0] for parts in shared)
    names = {
        path: keys.without_wrappers(dotted(path[len(root) :] if path[: len(root)] == root else path))
        for path in paths
    }
    own = [path for path in paths if path[:-1] in holders and "." in names[path]]
    if own and all(names[path].startswith("module.") for path in own):
        for path in own:
            names[path] = names[path].removeprefix("module.")
            report.notes.add(names[path], "DistributedDataParallel's prefix 'module.' was removed")
    return names


def _add(section: dict[str, Copies], outline: Outline, path: Path, copies: Copies) -> None:
    key = outline.keys[path]
    if key in outline.tables or key in outline.dense:
        message = f"another tensor also gets the key {key!r}; leave one out with --skip"
        raise UnsupportedError(message, table=dotted(path))
    section[key] = copies


def _sort_the_rest(
    outline: Outline, leaves: dict[Path, Copies], holders: set[Path], report: ImportReport
) -> None:
    """A strict load refuses dense entries that the model lacks, so RNG state and counters become metadata."""
    weighty: dict[Path, bool] = defaultdict(bool)
    for path, copies in leaves.items():
        weighty[path[:-1]] |= is_tensor(copies) and not _is_bookkeeping(first_copy(copies))
    for path, copies in leaves.items():
        depth = next((n for n, part in enumerate(path, 1) if str(part).endswith("_extra_state")), 0)
        if is_tensor(copies) and (path[:-1] in holders or weighty[path[:-1]]):
            _add(outline.dense, outline, path, copies)
            if path[:-1] not in holders:
                remark = "it lies outside the tables' state dict, so load may need rename= or strict=False"
                report.warnings.add(outline.keys[path], remark)
        elif depth and path[: depth - 1] in holders:
            key = outline.keys[path].removesuffix(f".{dotted(path[depth:])}")
            outline.extra_state.setdefault(key, {})[path[depth:]] = copies
        else:
            outline.others[path] = copies


def _is_bookkeeping(tensor: Tensor) -> bool:
    return not tensor.shape or (tensor.dtype not in dtypes.FLOATS and 0 < tensor.size <= _SMALL_ELEMENTS)
