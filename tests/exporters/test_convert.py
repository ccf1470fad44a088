"""`convert`, judged by the tools that read what it writes."""

import json
import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file
from torch import nn

import embzarr
from embzarr import convert, import_checkpoint
from embzarr.torch import save
from tests.importers.common import USER, assert_refused
from tests.importers.test_id_maps import filled
from tests.support.models import SHARDINGS, Job, Table, assert_same
from tests.support.ranks import on_ranks
from tests.torchrec import test_managed_collision as managed

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TARGETS = [("dcp", "out"), ("safetensors", "out"), ("safetensors", "out.safetensors")]


class Model(nn.Module):
    def __init__(self, seed):
        super().__init__()
        torch.manual_seed(seed)
        self.embeddings = nn.ModuleDict({"t": nn.Embedding(300, 5).bfloat16()})
        self.tied, self.norm = nn.Linear(5, 300, bias=False), nn.BatchNorm1d(3)
        self.tied.weight = self.embeddings["t"].weight
        self.norm.num_batches_tracked += seed
        for name, value in {
            "flags": torch.rand(7) > 0.5,
            "none": torch.ones(0, 3),
            "wide": torch.rand(2, 3, 700).double(),
            "long": torch.randint(99, (3000,), dtype=torch.int8),
        }.items():
            self.register_buffer(name, value)
        self.extra = {"seen": [seed, 2], "parts": [{"mean": torch.rand(200)}], "pair": (torch.rand(1), "a")}

    def get_extra_state(self):
        return self.extra

    def set_extra_state(self, state):
        self.extra = state


@pytest.fixture
def small_pieces(monkeypatch):
    for name in ("dcp_writer.CHUNK_BYTES", "dcp_writer.FILE_BYTES", "safetensors.PART_BYTES"):
        monkeypatch.setattr(f"embzarr.foreign.formats.{name}", 1024)
    monkeypatch.setattr("embzarr.foreign.converting._SLAB_BYTES", 1024)


def read_safetensors(path):
    if path.is_file():
        return load_file(path)
    places = json.loads((path / "model.safetensors.index.json").read_text())["weight_map"]
    assert len(set(places.values())) > 2
    return {key: load_file(path / file)[key] for key, file in places.items()}


@pytest.mark.parametrize(("to", "name"), TARGETS)
def test_a_plain_model_comes_back_bit_for_bit(to, name, small_pieces, tmp_path, path):
    saved, model, calls = Model(1), Model(2), []
    save(path, saved, torch.optim.Adagrad(saved.parameters()), step=3, rng=True)
    report = convert(path, tmp_path / name, to=to, progress=lambda *call: calls.append(call))
    expected = saved.state_dict()
    if to == "dcp":
        dcp.load(found := model.state_dict(), checkpoint_id=tmp_path / name)
        assert repr(found.pop("_extra_state")) == repr(saved.extra)
        assert set(report.keys) == set(expected) and not report.warnings
    else:
        found = read_safetensors(tmp_path / name)
        assert [warning.key for warning in report.warnings] == ["_extra_state"]
    del expected["_extra_state"]
    torch.testing.assert_close(dict(found), dict(expected), rtol=0, atol=0)
    assert {"embeddings.t.weight", "step", ":rng"} <= {note.key for note in report.notes}
    assert calls[-1] == (report.bytes, report.bytes)
    import_checkpoint(tmp_path / name, tmp_path / "back", skip=["_extra_state"] * (to == "dcp"))
    back = embzarr.open(tmp_path / "back")
    np.testing.assert_array_equal(back.dense["wide"], saved.wide)
    np.testing.assert_array_equal(back.tables["t"], saved.tied.weight.detach().float())


@pytest.mark.slow
def test_dcp_load_fills_a_sharded_model_under_any_plan(small_pieces, tmp_path, path):
    def tables(shardings):
        return [Table(f"t{i}", sharding, rows=45) for i, sharding in enumerate(shardings)]

    @on_ranks(2)
    def original():
        return Job(tables(SHARDINGS[:4] * 2)[:7], "adagrad", head=True).train([0]).save(path).values()

    convert(path, tmp_path / "dcp", to="dcp")

    @on_ranks(4)
    def loaded():
        results = []
        for dtensor, shardings in (False, SHARDINGS[::-1]), (True, SHARDINGS[3:0:-1]):
            job = Job(tables((shardings * 3)[:7]), head=True, seed=1, dtensor=dtensor)
            dcp.load(job.model.state_dict(), checkpoint_id=tmp_path / "dcp")
            results.append(job.values())
        return results

    for values in loaded[0]:
        assert_same(values, original[0])


@pytest.mark.slow
def test_optimizer_state_goes_back_through_a_live_model(tmp_path, path):
    def start(seed):
        job = Job([Table("user"), Table("copy", "data_parallel")], "adagrad", head=True, seed=seed)
        return job, {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}

    @on_ranks(2)
    def results():
        original = start(0)[0].train(range(2)).save(path)
        (bridge := start(1)[0]).load(path)
        state = {"model": bridge.model.state_dict(), "optimizer": bridge.optimizer.state_dict()}
        dcp.save(state, checkpoint_id=tmp_path / "dcp")
        resumed, state = start(2)
        dcp.load(state, checkpoint_id=tmp_path / "dcp")
        return resumed.train([2]).values(), original.train([2]).values()

    assert_same(*results[0])


@pytest.mark.slow
@pytest.mark.parametrize(("options", "world"), [({}, 2), ({"buckets": 4}, 4)], ids=["sorted", "hashed"])
def test_managed_collision_tables_take_their_ids_along(options, world, tmp_path, path):
    @on_ranks(2)
    def original():
        save(path, model := filled(**options))
        return managed.buffers(model)

    report = convert(path, tmp_path / "dcp", to="dcp")
    assert ["same 2 shard(s)" in warning.text for warning in report.warnings] == ([] if options else [True])
    convert(path, tmp_path / "a.safetensors", to="safetensors")
    assert_same({k: v.double() for k, v in load_file(tmp_path / "a.safetensors").items()}, original[0])

    @on_ranks(world)
    def loaded():
        model = managed.build(**options)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path / "dcp")
        return managed.buffers(model)

    assert_same(loaded[0], original[0])


def test_ids_and_quantization_are_mentioned(cli, tmp_path, path):
    embzarr.write(tmp_path / "a", {USER: np.float32([[0, 1, 2, 5]])}, ids={"user": ["ada"]})
    assert cli("quantize", tmp_path / "a", path, "--bits", 8).status == 0
    result = cli("convert", path, tmp_path / "a.safetensors", "--to", "safetensors")
    assert "its ids were left out" in result.err and "widened to float32" in result.err
    np.testing.assert_array_equal(
        load_file(tmp_path / "a.safetensors")[USER], embzarr.open(path).tables[USER]
    )


@pytest.mark.parametrize(("to", "name"), TARGETS)
def test_a_failure_leaves_nothing(to, name, cli, tmp_path, path):
    embzarr.write(path, {"a": np.ones((9, 2)), "b": np.ones((9, 2))})
    (folder := tmp_path / "to").mkdir()
    with mock.patch("embzarr.storage.syscalls.sync_file", side_effect=OSError(28, "No space left on device")):
        assert_refused(cli("convert", path, folder / name, "--to", to), folder / name, 1, "No space")
    (chunk,) = [
        file for file in (path / "tables/b/weight").rglob("*") if file.is_file() and file.suffix != ".json"
    ]
    chunk.write_bytes(b"\1" + chunk.read_bytes()[1:])
    assert_refused(cli("convert", path, folder / name, "--to", to), folder / name, 1, "tables/b/weight")
    assert not list(folder.iterdir())


def test_wrong_destinations(cli, tmp_path, path):
    embzarr.write(path, {"a": np.ones((1, 1))})
    (tmp_path / "taken.safetensors").write_text("mine")
    (tmp_path / "empty").mkdir()
    for destination, to, status in [
        (tmp_path / "taken.safetensors", "safetensors", 1),
        (tmp_path, "dcp", 1),
        (path / "inside", "dcp", 2),
        (tmp_path / "a.safetensors", "dcp", 2),
        (tmp_path / "a", "npz", 2),
        (tmp_path / "empty", "dcp", 0),
        (tmp_path / "new/parents", "safetensors", 0),
    ]:
        assert cli("convert", path, destination, "--to", to).status == status
    assert (tmp_path / "taken.safetensors").read_text() == "mine"
    with pytest.raises(embzarr.UsageError, match="'dcp', 'safetensors', 'dynamicemb'"):
        convert(path, tmp_path / "a", to="npz")


def test_dcp_says_that_it_needs_torch(tmp_path, path):
    embzarr.write(path, {"a": np.ones((1, 1))})
    program = "import sys; sys.modules['torch'] = None; from embzarr.cli import main; sys.exit(main())"
    command = [sys.executable, "-c", program, "convert", path, tmp_path / "a", "--to", "dcp"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 3 and "pip install 'embzarr[torch]'" in result.stderr
