import os
import subprocess
import sys

import pytest

EXPORT = """
import sys
sys.modules["torch"] = sys.modules["zarr"] = None
from embzarr.cli import main
sys.exit(main(["conformance", "cases", sys.argv[1]]))
"""


@pytest.fixture(scope="session")
def exported(tmp_path_factory):
    """By another process, which has neither torch nor zarr."""
    folder = tmp_path_factory.mktemp("cases")
    subprocess.run(
        [sys.executable, "-c", EXPORT, folder], check=True, env=os.environ | {"PYTHONHASHSEED": "1"}
    )
    return folder


@pytest.fixture(scope="session")
def checkpoint_of(exported):
    return lambda case: exported / "reader" / case.name / "checkpoint"
