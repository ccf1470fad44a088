"""Earlier releases, taken from the history."""

import io
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest


def python_of(commit, folder):
    """The command that runs Python with that release."""
    command = ["git", "archive", commit, "reference/embzarr", "schema", "SPEC.md"]
    try:
        done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip(f"needs git, and a clone that has the commit {commit}")
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return ["env", f"PYTHONPATH={folder / 'reference'}", sys.executable]
