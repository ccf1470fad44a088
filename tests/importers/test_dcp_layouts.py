"""The less usual ways in which DCP is told to lay out a step."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.checkpoint.filesystem import SerializationFormat
from torch.distributed.checkpoint.state_dict import (
    StateDictOptions,
    _flatten_optim_state_dict,
    get_state_dict,
)

import embzarr
from embzarr import import_checkpoint
from tests.importers.common import USER, assert_refused
from tests.importers.sources import save_with
from tests.importers.test_torchrec_models import assert_like_live_save
from tests.support.models import Job, Table
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")
TABLES = [Table("user"), Table("tiny", rows=1), Table("shop", "table_wise"), Table("copy", "data_parallel")]
WEIGHT = torch.ones(6, 4)


def as_safetensors(state, path):
    writer = dcp.FileSystemWriter(path, serialization_format=SerializationFormat.SAFETENSORS)
    dcp.save(state, storage_writer=writer)


@pytest.mark.slow
def test_layouts_of_a_sharded_model(cli, tmp_path, path):
    @on_ranks(2)
    def _():
        job = Job(TABLES, "adagrad", head=True, dense_kind="adam").train([0]).save(tmp_path / "live")
        model = job.model.state_dict()
        save_with("dcp", model, tmp_path / "step/model")
        save_with("dcp", job.optimizer.state_dict(), tmp_path / "step/optimizer")
        as_safetensors({"m": model, "o": job.optimizer.state_dict(), "epoch": 3}, tmp_path / "safetensors")
        job.optimizer.save_param_groups(True)
        flat = _flatten_optim_state_dict(job.optimizer.state_dict())
        save_with("dcp", {"m": model, "o": flat}, tmp_path / "flat")
        as_safetensors(Job([Table("user", "column_wise")]).model.state_dict(), tmp_path / "lossy")
        writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "shards"), save_distributed=True)
        dcp.save(model, storage_writer=writer)

    (tmp_path / "step/plan").write_text("{}")
    both = [tmp_path / "step/model", tmp_path / "step/optimizer"]
    for name in ("step", "safetensors", "flat", "both"):
        source = both if name == "both" else tmp_path / name
        report = import_checkpoint(source, tmp_path / f"from-{name}", optimizer="adam")
        records, _ = assert_like_live_save(tmp_path / f"from-{name}", tmp_path / "live")
        assert {record.hyperparameters["lr"] for record in records.values()} == {
            0.1 if name == "flat" else None
        }
        assert any(note.key == "plan" for note in report.notes) == (name == "step")
    assert_refused(cli("import", tmp_path / "lossy", path), path, 1, ".distcp", "only one of a rank's shards")

    assert "record no whole shapes" in cli("import", tmp_path / "shards", path).err
    for key, table in embzarr.open(tmp_path / "live").tables.items():
        assert embzarr.open(path).tables[key].weight[:].tolist() == table.weight[:].tolist()


def test_flattened_state_of_a_plain_model(tmp_path, path):
    job = Job([Table("user")], head=True, sharded=False)
    groups = [{"params": job.net.sparse.parameters(), "lr": 0.5}, {"params": job.net.head.parameters()}]
    job.optimizer = torch.optim.AdamW(groups, betas=(0.5, 0.75))
    job.train(range(2)).save(tmp_path / "live")
    options = StateDictOptions(flatten_optimizer_state_dict=True)
    model, optim = get_state_dict(job.model, job.optimizer, options=options)
    assert not import_checkpoint(save_with("dcp", {"m": model, "o": optim}, tmp_path / "dcp"), path).warnings
    records, live = assert_like_live_save(path, tmp_path / "live")
    assert records == live


def test_the_hugging_face_writer_in_one_process(tmp_path, path):
    writer = dcp.HuggingFaceStorageWriter(str(tmp_path / "hf"), fqn_to_index_mapping={USER: 1, "bias": 2})
    dcp.save({USER: WEIGHT, "bias": torch.ones(1)}, storage_writer=writer, no_dist=True)
    assert [entry.key for entry in import_checkpoint(tmp_path / "hf", path).entries] == [USER, "bias"]
    assert embzarr.open(path).tables["user"].weight[:].tolist() == WEIGHT.tolist()


def test_folders_that_are_unfinished_or_other_steps(cli, tmp_path, path):
    for name in ("step-1/model", "step-1/optimizer", "run/step-1", "run/step-20"):
        save_with("dcp", {USER: WEIGHT}, tmp_path / "old" / name)
    (tmp_path / "old/step-1/optimizer/.metadata").unlink()
    assert_refused(cli("import", tmp_path / "old/step-1", path), path, 1, "optimizer/.metadata", "not finish")
    assert_refused(cli("import", tmp_path / "old/run", path), path, 2, "'step-1', 'step-20'", "name one")
    assert_refused(cli("import", tmp_path / "old", path), path, 1, "name one: 'step-1'")
