"""Import other tools' checkpoints, without torch.

A reader turns one format's files into `Contents`, and everything after that is the same for all formats.
To add a format, write its reader and list it in `_FOLDER_READERS` or `_FILE_READERS`.
"""

import os
from collections.abc import Callable
from typing import NamedTuple

from embzarr.array.source import ArraySource
from embzarr.checkpoint.builder import Builder
from embzarr.errors import CheckpointError, InvalidCheckpointError, UnsupportedError, UsageError
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import Entry, TableEntry
from embzarr.format.geometry import Box
from embzarr.format.names import short_name
from embzarr.format.root import Run
from embzarr.importers import dcp, single_file, torch_save, torchsnapshot
from embzarr.importers.contents import Contents, ForeignArray, Leaves, dotted, nest
from embzarr.importers.files import Files, damaged, located
from embzarr.importers.optimizer_record import optimizer_records, verbatim_record
from embzarr.importers.optimizer_state import EMPTY_VALUE, OptimizerStates, ParamState, read_optimizers
from embzarr.importers.options import ImportOptions, ImportReport
from embzarr.importers.state_dict import Sections, classify, every_value, one_array, one_value, sharding_of
from embzarr.parallel import Meter, Progress
from embzarr.storage import Location, open_store
from embzarr.storage.local import LocalStore

__all__ = ["ImportOptions", "ImportReport", "import_checkpoint"]


class _FileReader(NamedTuple):
    suffix: str
    magic_offset: int
    magic: bytes
    read: Callable[[Files, str], Contents]


_FOLDER_READERS = {dcp.INDEX: dcp.read, torchsnapshot.INDEX: torchsnapshot.read}
"""By the file that marks such a folder."""
_FILE_READERS = [
    _FileReader(".npy", 0, b"\x93NUMPY", single_file.read_npy),
    _FileReader(".safetensors", 4, b"\0\0\0\0{", single_file.read_safetensors),
]
_SUFFIXES = tuple(reader.suffix for reader in _FILE_READERS)
_HEAD_BYTES = max(reader.magic_offset + len(reader.magic) for reader in _FILE_READERS)
_EXPECTED = "a DCP or torchsnapshot folder, a .npy file or a safetensors file"

_Plan = list[tuple[Entry, dict[str, ForeignArray]]]
"""Each entry, with its arrays by their paths."""


def import_checkpoint(
    source: Location,
    destination: Location,
    options: ImportOptions | None = None,
    progress: Progress | None = None,
) -> ImportReport:
    """Recognise `source` and copy it into a new checkpoint. After an error there is no checkpoint."""
    options = options or ImportOptions()
    contents = _read_source(source)
    report = ImportReport(contents.tool)
    sections = classify(contents, options, report)
    optimizers = read_optimizers(contents, sections, options, report)
    plan = _plan(contents, sections, optimizers, options, report)
    run = _run(contents, sections, optimizers.others, options.step, report)
    report.entries = [entry for entry, _ in plan]
    for file in sorted(contents.files.without_crcs):
        report.warnings.add(file, "torch saved it without CRCs, so it could not be checked for damage")

    meter = Meter(progress, sum(entry.decoded_bytes for entry in report.entries))
    names = [(entry.section, entry.short_name) for entry in report.entries]
    with Builder(destination, run, compression=options.compression, expected=names, meter=meter) as builder:
        for entry, arrays in plan:
            _copy(builder, entry, arrays)
    return report


def _read_source(location: Location) -> Contents:
    """Recognise a source by what it holds, with no need to list a folder."""
    store, path = open_store(location), os.fsdecode(location)
    folder = Files(store)
    # A file is tried first, since a web server may answer anything at all for a path below one.
    if path.endswith(_SUFFIXES) and (contents := _read_file(path)):
        return contents
    indexes = [index for index in _FOLDER_READERS if folder.has(index)]
    if len(indexes) > 1:
        raise UnsupportedError(f"{path} holds both {indexes[0]} and {indexes[1]}; move one away")
    if indexes:
        return _FOLDER_READERS[indexes[0]](folder)
    dcp.refuse_without_index(folder)
    if folder.has("zarr.json"):
        raise UsageError(f"{path} is already a Zarr hierarchy; expected {_EXPECTED}")
    if folder.has("model.safetensors") or folder.has("model.safetensors.index.json"):
        raise UsageError(f"{path} is a folder; name the .safetensors file in it that holds the table")
    if contents := _read_file(path):
        return contents
    reason = f"has neither {' nor '.join(_FOLDER_READERS)}, which are hidden files"
    if isinstance(store, LocalStore):
        reason = store.why_no_checkpoint() or reason
    else:  # an object store has no folders to look for
        reason = f"does not exist, or is a folder that {reason}"
    raise InvalidCheckpointError(f"{path} {reason}; expected {_EXPECTED}")


def _read_file(path: str) -> Contents | None:
    """None if there is no such file."""
    parent, name = os.path.split(path)
    if not name:
        return None
    files = Files(open_store(parent or "."))
    if not files.has(name):
        return None
    if name in _FOLDER_READERS or name.endswith(".distcp"):
        raise UsageError("this is one file of a checkpoint; name its folder", file=name)
    head = files.read(name, 0, min(files.size(name), _HEAD_BYTES))
    for reader in _FILE_READERS:
        if head.startswith(reader.magic, reader.magic_offset):
            return reader.read(files, name)
    if head.startswith(torch_save.ZIP_MAGIC):
        raise UnsupportedError(f"torch.save and .npz archives are not supported; give {_EXPECTED}", file=name)
    if name.endswith(_SUFFIXES):
        raise damaged(name, "the file is damaged or cut off: it does not begin as its format does")
    raise UnsupportedError(f"this is not {_EXPECTED}", file=name)


def _plan(
    contents: Contents,
    sections: Sections,
    optimizers: OptimizerStates,
    options: ImportOptions,
    report: ImportReport,
) -> _Plan:
    records = {} if options.weights_only else optimizer_records(sections, optimizers, options, report)
    plan: _Plan = []
    for key, copies in (sections.tables | sections.dense).items():
        value = one_array(key, copies, report, may_differ=key in sections.dense)
        shape, dtype, record = value.tensor_shape, value.dtype, records.get(key)
        if key in sections.dense:
            entry = Entry(key=key, shape=shape, dtype=dtype, optimizer=record)
        else:
            new_key, sharding = options.name or key, sharding_of(copies, record, contents)
            name = short_name(new_key)
            entry = TableEntry(
                key=new_key, name=name, shape=shape, dtype=dtype, optimizer=record, sharding=sharding
            )
        plan.append((entry, _arrays(entry, value, optimizers.states.get(key))))
    for key, (kind, state) in optimizers.unattached.items():
        record = verbatim_record(kind, state)
        entry = Entry(key=key, shape=EMPTY_VALUE.shape, dtype=EMPTY_VALUE.dtype, optimizer=record)
        plan.append((entry, _arrays(entry, EMPTY_VALUE, state)))
    return plan


def _arrays(entry: Entry, value: ForeignArray, state: ParamState | None) -> dict[str, ForeignArray]:
    arrays = {entry.value_path: value}
    if entry.optimizer and state:
        for name, array in state.arrays.items():
            arrays[entry.optimizer.slot_path(state.slot_name(name, entry.optimizer.kind))] = array
    return arrays


def _run(
    contents: Contents, sections: Sections, others: Leaves, step: int | None, report: ImportReport
) -> Run:
    values = {}
    for path, copies in (sections.others | others).items():
        values[path] = every_value(dotted(path), copies, report)
        report.notes.add(dotted(path[:2]), "kept in metadata")
    extra_state = {key: one_value(key, leaves, report) for key, leaves in sections.extra_state.items()}
    try:
        return Run.checked(step, {**contents.metadata, **nest(values)}, extra_state)
    except CheckpointError as error:
        message = f"its other values do not fit in metadata: {error.message}; leave some out with --skip"
        raise UnsupportedError(message, file=contents.index_file) from None


def _copy(builder: Builder, entry: Entry, arrays: dict[str, ForeignArray]) -> None:
    sources: dict[str, ArraySource] = {}
    for path, array in arrays.items():
        dtype = entry.arrays[path].dtype
        sources[path] = array if array.dtype == dtype else _Widened(array, dtype)
    with located(table=entry.key):
        builder.write(entry, sources)
        for array in arrays.values():
            array.check()


class _Widened(ArraySource):
    """A table's half-precision state, which widens exactly."""

    def __init__(self, saved: ArraySource, dtype: str) -> None:
        self.shape, self.dtype, self._saved = saved.shape, dtype, saved

    def read(self, box: Box) -> NDArray:
        return dtypes.to_readable(self._saved.read(box), self._saved.dtype).astype(dtypes.stored(self.dtype))
