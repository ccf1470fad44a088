"""Release 0.1.0, taken from the history, against today's checkpoints and today's kit."""

import json
import os
import subprocess

import numpy as np
import pytest
import torch

import embzarr
from embzarr.conformance.runner import Settings, run_kit
from embzarr.torch import CheckpointManager, save
from tests.compatibility.releases import python_of

pytestmark = pytest.mark.slow
COMMIT = "197dc24"
READ = """
import json, sys, numpy, embzarr
assert embzarr.__version__ == "0.1.0"

def values(entry):
    try:
        slots = entry.optimizer.state.values() if entry.optimizer else ()
        return [numpy.asarray(array).tolist() for array in (entry, *slots)]
    except embzarr.UnsupportedError:
        return "unsupported"

for path in sys.argv[1:]:
    found = embzarr.open(path)
    entries = {key: values(entry) for key, entry in {**found.tables, **found.dense}.items()}
    problems = sorted({problem.rule for problem in embzarr.verify(path).problems})
    print(json.dumps({"step": found.step, "problems": problems, "entries": entries}))
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return python_of(COMMIT, tmp_path_factory.mktemp("release"))


def read_by(release, *paths):
    done = subprocess.run([*release, "-c", READ, *map(os.fspath, paths)], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return [json.loads(line) for line in done.stdout.splitlines()]


class Training:
    def __init__(self):
        self.model = torch.nn.Sequential(torch.nn.Embedding(500, 8), torch.nn.Linear(8, 1))
        self.optimizer = torch.optim.Adagrad(self.model.parameters())
        self.options = {
            "scheduler": torch.optim.lr_scheduler.StepLR(self.optimizer, 1),
            "state": {"average": torch.nn.Linear(64, 64)},
            "rank_state": {"loader": torch.nn.Linear(1, 1)},
            "rng": True,
            "ids": {"0.weight": [f"user-{row}" for row in range(500)]},
        }

    def step(self):
        self.model(torch.tensor([3, 7])).sum().backward()
        self.optimizer.step()
        named = self.model.named_parameters()
        return {key: [each.tolist(), self.optimizer.state[each]["sum"].tolist()] for key, each in named}


def test_it_reads_and_verifies_full_checkpoints_with_state_ids_and_origin(release, tmp_path):
    job, paths = Training(), [tmp_path / name for name in ("full", "run/step-1", "copy")]
    expected = job.step()
    save(paths[0], job.model, job.optimizer, step=1, **job.options)
    with CheckpointManager(
        tmp_path / "run", job.model, job.optimizer, incremental=True, **job.options
    ) as manager:
        manager.save(1)
    embzarr.archive(paths[0], paths[2])
    assert all((path / node).is_dir() for path in paths for node in ("state", "tables/0/ids"))
    assert b'"source"' in (paths[2] / "run/zarr.json").read_bytes()
    assert read_by(release, *paths) == [{"step": 1, "problems": [], "entries": expected}] * 3


def test_it_reports_a_deltas_entries_as_unsupported_and_reads_its_archive(release, tmp_path):
    job = Training()
    job.step()
    save(tmp_path / "base", job.model, job.optimizer, **job.options)
    expected = job.step()
    save(tmp_path / "delta", job.model, job.optimizer, base=tmp_path / "base", **job.options)
    embzarr.archive(tmp_path / "delta", tmp_path / "whole")
    delta, whole = read_by(release, tmp_path / "delta", tmp_path / "whole")
    assert delta == {
        "step": None,
        "problems": ["feature-known"],
        "entries": expected | {"0.weight": "unsupported"},
    }
    assert whole == {"step": None, "problems": [], "entries": expected}


def test_it_reads_quantized_tables_with_ids(release, tmp_path):
    embzarr.write(tmp_path / "plain", {"t": np.array([[0, 255]], "float32")}, ids={"t": [7]})
    embzarr.quantize(tmp_path / "plain", tmp_path / "small", bits=8)
    assert read_by(release, tmp_path / "small") == [
        {"step": None, "problems": [], "entries": {"t": [[[0, 255]]]}}
    ]


def test_it_reports_only_the_tables_with_spare_rows_as_unsupported(release, path):
    tables = {name: np.array([[1], [2], [3]]) for name in ("whole", "trailing", "gaps")}
    embzarr.write(path, tables, ids={"whole": [7, 8, 9], "trailing": [7], "gaps": [None, "a"]})
    entries = {"whole": [[[1], [2], [3]]], "trailing": "unsupported", "gaps": "unsupported"}
    assert read_by(release, path) == [{"step": None, "problems": ["feature-known"], "entries": entries}]


@pytest.mark.parametrize("role", ["reader", "writer"])
def test_its_adapter_passes_todays_kit(release, role):
    report = run_kit(role, [*release, "-m", "embzarr.conformance.reference"], Settings())
    assert (report.failures, report.ok) == ([], True)
