"""Which of a model's entries hold a NaN or an infinity. It is found from the very bytes that are written."""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial

from embzarr.array.source import ArraySource
from embzarr.array.writer import BATCH_BYTES
from embzarr.format import dtypes
from embzarr.format.dtypes import NDArray
from embzarr.format.entries import STATE, Entry
from embzarr.format.geometry import Box
from embzarr.format.run import NAN, NotFinite, worst_in
from embzarr.parallel import run_tasks
from embzarr.torch.live.entry import LiveEntry
from embzarr.torch.live.staging import ShardSource, Staging

Found = tuple[LiveEntry, str, str]
"""An entry, the path of one of its arrays, and `NAN` or `INFINITY`."""


class Watched(ArraySource):
    """Notes what is not finite in all that is read through it."""

    def __init__(self, source: ArraySource) -> None:
        self._source, self.shape, self.dtype = source, source.shape, source.dtype
        self.found: set[str] = set()

    def read(self, box: Box) -> NDArray:
        values = self._source.read(box)
        if worst := worst_in(values, self.dtype):
            self.found.add(worst)
        return values


def classified(found: Iterable[Found]) -> NotFinite:
    parts = []
    for live, path, worst in found:
        entry = live.entry
        if entry.section == STATE:
            continue
        if path == _path_of_values(entry) and not live.is_buffer:
            parts.append(NotFinite({entry.key: worst}, {}))
        else:
            parts.append(NotFinite({}, {entry.key: worst}))
    return merged(parts)


def _path_of_values(entry: Entry) -> str:
    """In a delta they may be a patch."""
    if entry.delta and entry.value_path in entry.delta.patched:
        return entry.delta.patch_path(entry.value_path)
    return entry.value_path


def merged(parts: Iterable[NotFinite | None]) -> NotFinite:
    known = [part for part in parts if part]
    return NotFinite(_worst(part.parameters for part in known), _worst(part.others for part in known))


def _worst(parts: Iterable[Mapping[str, str]]) -> dict[str, str]:
    total: dict[str, str] = {}
    for part in parts:
        total |= {key: worst for key, worst in part.items() if total.get(key) != NAN}
    return dict(sorted(total.items()))


def beyond_patches(entries: Sequence[LiveEntry], of_base: NotFinite | None) -> NotFinite:
    """A delta does not write the rows that it takes from its base. Look at those that may not be finite."""
    if of_base is not None:  # else its writer did not look
        doubtful = {*of_base.parameters, *of_base.others}
        entries = [live for live in entries if live.entry.key in doubtful]
    staging = Staging()
    watched = [
        (live, path, shard.box, Watched(ShardSource(shard.box.ends, spec.dtype, [shard], staging)))
        for live in entries
        for path, spec in live.entry.arrays.items()
        if spec.dtype in dtypes.FLOATS
        for shard in live.arrays.get(path, ())
    ]
    run_tasks(
        partial(source.read, slab) for _, _, box, source in watched for slab in source.slabs(box, BATCH_BYTES)
    )
    return classified((live, path, worst) for live, path, _, source in watched for worst in source.found)
