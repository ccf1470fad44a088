"""Plan every entry of an import, and then stream them into a new checkpoint."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from embzarr.array.source import ArraySource
from embzarr.checkpoint.builder import Builder
from embzarr.errors import CheckpointError, UnsupportedError, UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.geometry import Box
from embzarr.format.names import short_name
from embzarr.format.root import Run
from embzarr.importers.copies import every_value, one_tensor, one_value
from embzarr.importers.optimizers import NO_PARAMETER, Optimizers, read_optimizers
from embzarr.importers.options import ImportOptions
from embzarr.importers.outline import Outline, outline_of
from embzarr.importers.readers.contents import Contents, Copies, Path, dotted, nest
from embzarr.importers.readers.detection import read_source
from embzarr.importers.readers.tensors import Tensor
from embzarr.importers.records import Optimizer
from embzarr.importers.report import ImportReport
from embzarr.importers.shards import sharding_of
from embzarr.parallel import Meter, Progress
from embzarr.storage import Location


class _Planned(NamedTuple):
    entry: Entry
    tensors: dict[str, Tensor]
    """By array path."""


def import_checkpoint(
    source: Location,
    destination: Location,
    options: ImportOptions | None = None,
    progress: Progress | None = None,
) -> ImportReport:
    """Recognise `source` and copy it into a new checkpoint. After an error there is no checkpoint."""
    options = options or ImportOptions()
    contents = read_source(source)
    report = ImportReport(contents.tool)
    outline = outline_of(contents, options, report)
    if options.name and len(outline.tables) > 1:
        raise UsageError(f"--name needs a single table, and there are {len(outline.tables)}; add --table")
    if options.weights_only:
        optimizers = Optimizers()
        for prefix in outline.optimizers:
            report.notes.add(dotted(prefix) or "state", "left out by --weights-only")
    else:
        optimizers = read_optimizers(contents, outline, options, report)
    plan = _plan(contents, outline, optimizers, options, report)
    run = _run(contents, outline, optimizers.others, options, report)
    report.entries = [entry for entry, _ in plan]

    arrays = [spec for entry in report.entries for spec in entry.arrays.values()]
    meter = Meter(progress, sum(math.prod(a.shape) * dtypes.stored(a.dtype).itemsize for a in arrays))
    expected = [(entry.section, entry.short_name) for entry in report.entries]
    with Builder(
        destination, run, compression=options.compression, expected=expected, meter=meter
    ) as builder:
        for entry, tensors in plan:
            _copy(builder, entry, tensors)
    return report


def _plan(
    contents: Contents, outline: Outline, optimizers: Optimizers, options: ImportOptions, report: ImportReport
) -> list[_Planned]:
    plan = []
    for key, copies in (outline.tables | outline.dense).items():
        value = one_tensor(key, copies, report, may_differ=key in outline.dense)
        optimizer = optimizers.by_key.get(key)
        entry = Entry(key=key, shape=value.shape, dtype=value.dtype)
        if key in outline.tables:
            sharding = sharding_of(copies, optimizer.record if optimizer else None, contents)
            key = options.name or key
            entry = TableEntry(
                key=key, name=short_name(key), shape=value.shape, dtype=value.dtype, sharding=sharding
            )
        plan.append(_with_optimizer(entry, value, optimizer))
    for key, optimizer in optimizers.unattached.items():
        entry = Entry(key=key, shape=NO_PARAMETER.shape, dtype=NO_PARAMETER.dtype)
        plan.append(_with_optimizer(entry, NO_PARAMETER, optimizer))
    return plan


def _with_optimizer(entry: Entry, value: Tensor, optimizer: Optimizer | None) -> _Planned:
    tensors = {entry.value_path: value}
    if optimizer:
        entry = replace(entry, optimizer=optimizer.record)
        tensors |= {optimizer.record.slot_path(name): tensor for name, tensor in optimizer.tensors.items()}
    return _Planned(entry, tensors)


def _run(
    contents: Contents,
    outline: Outline,
    others: Mapping[Path, Copies],
    options: ImportOptions,
    report: ImportReport,
) -> Run:
    values: dict[Path, Any] = {}
    for path, copies in {**outline.others, **others}.items():
        values[path] = every_value(dotted(path), copies, report)
        report.notes.add(dotted(path[:2]), "kept in metadata")
    extra_state = {key: one_value(key, leaves, report) for key, leaves in outline.extra_state.items()}
    try:
        return Run.checked(options.step, {**contents.metadata, **nest(values)}, extra_state)
    except CheckpointError as error:
        message = f"its other values do not fit in metadata: {error.message}; leave some out with --skip"
        raise UnsupportedError(message, file=contents.index_file) from None


def _copy(builder: Builder, entry: Entry, tensors: Mapping[str, Tensor]) -> None:
    try:
        builder.write(entry, {p: _TensorSource(t, entry.arrays[p].dtype) for p, t in tensors.items()})
        for tensor in tensors.values():
            tensor.check()
    except CheckpointError as error:
        error.locate(table=entry.key)
        raise


class _TensorSource(ArraySource):
    def __init__(self, tensor: Tensor, dtype: str) -> None:
        self.shape, self.dtype, self._tensor = tensor.shape or (1,), dtype, tensor

    def read(self, box: Box) -> NDArray:
        tensor = self._tensor
        values = tensor.read(box if tensor.shape else Box((), ())).reshape(box.sizes)
        if self.dtype != tensor.dtype:  # a table's half-precision state, which widens exactly
            values = dtypes.to_readable(values, tensor.dtype).astype(dtypes.stored(self.dtype))
        return values
