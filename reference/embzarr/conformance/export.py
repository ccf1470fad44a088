"""Write the cases into a folder, for test suites that do not use the protocol."""

from collections.abc import Sequence
from pathlib import Path

from embzarr.conformance.cases import reader_cases, writer_cases
from embzarr.conformance.cases.case import Case
from embzarr.errors import StorageError, UsageError


def export_cases(folder: Path) -> dict[str, int]:
    """Returns the number of cases for each role."""
    small = [case for case in writer_cases() if not case.large_shape]
    roles: dict[str, Sequence[Case]] = {"reader": reader_cases(), "writer": small}
    try:
        if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
            raise UsageError(f"{folder} exists and is not an empty folder")
        for role, cases in roles.items():
            for case in cases:
                case.export(folder / role / case.name)
    except OSError as error:
        raise StorageError(f"cannot write the cases into {folder}: {error.strerror}") from None
    return {role: len(cases) for role, cases in roles.items()}
