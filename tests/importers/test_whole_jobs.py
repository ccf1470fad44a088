"""An imported job goes on with all its objects, and a plain model comes through whole."""

import json
import random

import numpy as np
import pyarrow as pa
import pyarrow.parquet
import pytest
import torch
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict

import embzarr
from embzarr.torch import load, save
from tests.importers.sources import save_with


class Position:
    def __init__(self):
        self.state = {"seen": 0, "order": np.zeros(3), "by_file": {0: 0}, "blob": b"", "skipped": {}}

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


class Job:
    def __init__(self, seed):
        for reseed in (random.seed, np.random.seed, torch.manual_seed):
            reseed(seed)
        self.model = nn.ModuleDict(
            {"item_emb": nn.Embedding(40, 4), "head": nn.Linear(4, 1), "drop": nn.Dropout()}
        )
        self.ema = torch.optim.swa_utils.AveragedModel(self.model)
        groups = [
            {"params": self.model.item_emb.parameters(), "lr": 0.3},
            {"params": self.model.head.parameters()},
        ]
        self.optimizer = torch.optim.Adam(groups, lr=0.01)
        self.scheduler, self.position = (
            torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 5]),
            Position(),
        )

    def train(self, steps):
        for _ in range(steps):
            ids = torch.tensor([random.randrange(40), np.random.randint(40)])
            self.model.head(self.model.drop(self.model.item_emb(ids))).square().sum().backward()
            self.optimizer.step(), self.optimizer.zero_grad(), self.scheduler.step()
            self.ema.update_parameters(self.model)
            seen = self.position.state["seen"] + 1
            self.position.state |= {
                "seen": seen,
                "order": self.position.state["order"] + 1,
                "blob": bytes(seen),
            }
            self.position.state["by_file"][0] += 1
        return repr(
            [self.ema.state_dict(), self.scheduler.get_last_lr(), sorted(self.position.state.items())]
        )


@pytest.mark.parametrize("tool", ["dcp", "torch.save"])
@pytest.mark.parametrize("as_tables", [[], ["item_emb.*"]])
def test_an_imported_job_equals_the_unbroken_run(tmp_path, path, tool, as_tables):
    (job := Job(0)).train(3)
    parts = {
        "model": job.model,
        "optimizer": job.optimizer,
        "lr": job.scheduler,
        "ema": job.ema,
        "position": job.position,
    }
    source = {name: each.state_dict() for name, each in parts.items()} | {"epoch": 1}
    source["rng"] = {
        "cpu": torch.get_rng_state(),
        "python": random.getstate(),
        "numpy": np.random.get_state(),
    }
    if tool == "dcp":
        save_with(
            "dcp", source | {"optimizer": get_state_dict(job.model, job.optimizer)[1]}, tmp_path / "old"
        )
    else:
        torch.save(source, tmp_path / "old")
    unbroken = job.train(4)
    embzarr.import_checkpoint(tmp_path / "old", path, as_tables=as_tables)
    job = Job(1)
    report = load(
        path,
        job.model,
        job.optimizer,
        scheduler=job.scheduler,
        state={"ema": job.ema, "position": job.position},
        rng=True,
    )
    assert job.train(4) == unbroken and report.metadata["epoch"] == 1 and embzarr.verify(path).ok
    assert [table.name for table in embzarr.open(path).tables.values()] == ["item_emb"] * len(as_tables)
    with pytest.raises(embzarr.MismatchError, match="only one of the StepLR and the imported scheduler"):
        load(path, job.model, job.optimizer, scheduler=torch.optim.lr_scheduler.StepLR(job.optimizer, 1))


@pytest.mark.parametrize("to", ["dcp", "safetensors"])
@pytest.mark.parametrize(
    "build",
    [lambda: nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4)), lambda: nn.PReLU(3, random.random())],
)
def test_what_convert_writes_comes_back(tmp_path, to, build):
    save(tmp_path / "a", model := build())
    embzarr.convert(tmp_path / "a", tmp_path / "out", to=to)
    embzarr.import_checkpoint(tmp_path / "out", tmp_path / "b")
    load(tmp_path / "b", fresh := build())
    torch.testing.assert_close(fresh.state_dict(), model.state_dict(), rtol=0, atol=0)


VECTORS = np.arange(36, dtype="f4").reshape(3, 12)


@pytest.fixture
def with_ids(tmp_path):
    np.save(tmp_path / "items.npy", VECTORS)

    def run(content):
        (tmp_path / "ids").write_bytes(content if isinstance(content, bytes) else content.encode())
        embzarr.import_checkpoint(
            tmp_path / "items.npy",
            path := tmp_path / f"{len(list(tmp_path.iterdir()))}",
            ids_file=tmp_path / "ids",
        )
        return embzarr.open(path).tables["items"].ids[:].tolist()

    return run


@pytest.mark.parametrize("ids", [[5, -17, 2**60], ["sku-1", "two words", "é"], ["007", "7", "8"]])
def test_ids_in_a_file_beside_the_vectors(with_ids, tmp_path, ids):
    lines, scored = "\n".join(map(str, ids)), "".join(f"{each},0.5\n" for each in ids)
    np.save(tmp_path / "ids.npy", ids)
    for text in (
        lines,
        f"# ours\nitem_id\n{lines}\n\n",
        f"All items\nid\n{lines}",
        f"id,score\n{scored}",
        json.dumps(ids),
    ):
        assert with_ids(text) == with_ids(text.replace("\n", "\r\n").encode("utf-16")) == ids
    assert with_ids((tmp_path / "ids.npy").read_bytes()) == ids


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("a\nb", "2 ids for 3 rows"),
        ("a\nb\nc\nd", "4 ids for 3 rows"),
        ("id\n1\n2", "looks like a header"),
        ("a\nb\na", "repeated"),
        ("a,1\nb,2\nc,3", "has 2 columns"),
        ("1\n2\n1.2E+17", "scientific notation"),
    ],
)
def test_a_file_of_ids_that_does_not_fit_is_refused(with_ids, text, message):
    with pytest.raises(embzarr.CheckpointError, match=message):
        with_ids(text)


@pytest.mark.parametrize("name", ["{}", "dim_{}", "V{:02}"])
def test_parquet_with_a_column_for_each_dimension(tmp_path, path, name):
    columns = dict(sorted((name.format(n), VECTORS[:, n].copy()) for n in range(12)))
    pyarrow.parquet.write_table(
        pa.table({"item_id": [7, 8, 9], "price": [0.5] * 3} | columns), file := tmp_path / "items.parquet"
    )
    embzarr.import_checkpoint(file, path)
    table = embzarr.open(path).tables["items"]
    assert table.columns["price"][:].tolist() == [0.5] * 3
    assert (table[:].tolist(), table.ids[:].tolist()) == (VECTORS.tolist(), [7, 8, 9])
    del columns[name.format(4)]
    pyarrow.parquet.write_table(pa.table(columns), file)
    with pytest.raises(embzarr.UsageError, match="have a gap"):
        embzarr.import_checkpoint(file, tmp_path / "other")
