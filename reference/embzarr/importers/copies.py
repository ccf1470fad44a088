"""torchsnapshot keeps every rank's copy of what is not sharded, and a checkpoint has one."""

from collections.abc import Mapping
from typing import Any

from embzarr.errors import InvalidCheckpointError, UnsupportedError
from embzarr.importers.outline import first_copy
from embzarr.importers.readers.contents import Copies, Path, nest
from embzarr.importers.readers.tensors import Tensor
from embzarr.importers.report import ImportReport

_MAX_PLAIN_ELEMENTS = 2**16


def one_tensor(key: str, copies: Copies, report: ImportReport, may_differ: bool) -> Tensor:
    """The lowest rank's. Buffers may differ between ranks, but the replicas of a table must not."""
    first = first_copy(copies)
    for rank, copy in copies.items():
        if copy is first or first.same_bytes(copy):
            continue
        ours, theirs = (tensor.pieces[0].payload.file for tensor in (first, copy))
        if not may_differ:
            message = f"rank {rank}'s copy differs from rank {min(copies)}'s in {ours}"
            causes = "either file is damaged, or the ranks were not replicas"
            raise InvalidCheckpointError(f"{message}: {causes}", file=theirs, table=key)
        report.warnings.add(key, f"the copies in {ours} and {theirs} differ, and the first was kept")
        break
    return first


def plain(key: str, value: Any) -> Any:
    if not isinstance(value, Tensor):
        return value
    if value.size > _MAX_PLAIN_ELEMENTS or max(value.shape, default=0) > _MAX_PLAIN_ELEMENTS:
        raise UnsupportedError("a tensor this large has no place here; leave it out with --skip", table=key)
    return value.tolist()


def all_same(values: list[Any]) -> bool:
    return len({repr(value) for value in values}) <= 1  # unlike ==, this holds for NaN


def one_value(key: str, leaves: Mapping[Path, Copies], report: ImportReport) -> Any:
    """The lowest rank's leaves, nested again."""
    values = {path: [plain(key, copies[rank]) for rank in sorted(copies)] for path, copies in leaves.items()}
    if not all(map(all_same, values.values())):
        report.warnings.add(key, "the ranks saved different values, and the lowest rank's were kept")
    return nest({path: by_rank[0] for path, by_rank in values.items()})


def every_value(key: str, copies: Copies, report: ImportReport) -> Any:
    """The one value, or every rank's where they differ, as data loaders' positions do."""
    values = {rank: plain(key, copy) for rank, copy in sorted(copies.items())}
    if all_same(list(values.values())):
        return values[min(values)]
    report.notes.add(key, "the ranks saved different values, which metadata holds under 'by_rank'")
    return {"by_rank": values}
