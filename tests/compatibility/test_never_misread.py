"""An earlier release need not read today's checkpoints, but it refuses whatever it would get wrong."""

import json
import subprocess

import numpy as np
import pytest

import embzarr
from tests.compatibility.releases import python_of

pytestmark = pytest.mark.slow
READ = """
import json, sys, embzarr
assert not hasattr(embzarr, "Run")

def rows(key):
    try:
        return tables[key].weight[:].tolist()
    except embzarr.UnsupportedError:
        return "unsupported"

tables = embzarr.open(sys.argv[1]).tables
print(json.dumps({key: rows(key) for key in tables}))
"""


@pytest.mark.parametrize("commit", ["197dc24", "0b3e34f"])
def test_a_spare_row_is_never_taken_for_one_with_an_id(commit, path, tmp_path):
    tables = {name: np.array([[1], [2], [3]]) for name in ("whole", "trailing", "gaps")}
    embzarr.write(path, tables, ids={"whole": [7, 8, 9], "trailing": [7], "gaps": [None, "a"]})
    command = [*python_of(commit, tmp_path / "release"), "-c", READ, str(path)]
    read = json.loads(subprocess.run(command, capture_output=True, check=True).stdout)
    assert read == {"whole": [[1], [2], [3]], "trailing": "unsupported", "gaps": "unsupported"}
