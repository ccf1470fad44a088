"""An import takes the ranks' files of one save, with all that is their own, and refuses a mixture."""

import shlex

import numpy as np
import pytest
import safetensors.numpy
import torch
import torch.distributed as dist
from fbgemm_gpu import split_table_batched_embeddings_ops_training as fbgemm
from torch import nn

import embzarr
from embzarr.torchrec import load
from tests.importers.common import USER, assert_refused
from tests.importers.sources import save_with
from tests.support.models import Job, Table
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.slow


def adam_state(name, step=5.0, moment=0.0):
    slots = {"exp_avg": torch.full((2,), moment), "exp_avg_sq": torch.ones(2), "step": torch.tensor(step)}
    return {"optimizer": {"state": {name: slots}}}


MIXED = {
    "step": lambda n: {"step": n},
    "tensor": lambda n: {"trainer": {"global_step": torch.tensor(n)}},
    "numpy": lambda n: {"currentEpoch": np.int64(n)},
    "scheduler": lambda n: {"scheduler": {"_step_count": n}},
    "buffer": lambda n: {"model": {"num_updates": torch.tensor([n])}},
    "optimizer": lambda n: {"model": {"data.w": torch.ones(2)}} | adam_state("data.w", step=float(n)),
    "by position": lambda n: adam_state(0, step=float(n)),
    "weight": lambda n: {"model": {"head.weight": torch.full((2, 2), n * 1.0)}, "epoch": 1},
}
UNLIKE = {
    "moments": lambda n: {"model": {"w": torch.ones(2)}} | adam_state("w", moment=n * 1.0),
    "trained": lambda n: {"model": {"w": torch.full((2,), n * 1.0)}, "step": 1} | adam_state("w"),
    "no sign of one save": lambda n: {"model": {"scale": torch.full((2,), n * 1.0)}},
}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    """For each case, rank 0's file of step 100 and rank 1's of step 200."""
    folders = tmp_path_factory.mktemp("mixed")

    @on_ranks(2)
    def _():
        tables = Job([Table("user")]).model.state_dict()
        for name, case in (MIXED | UNLIKE | {"plain": lambda n: {}}).items():
            state = case(100 + 100 * dist.get_rank())
            state["model"] = tables | state.get("model", {})
            (folders / name).mkdir(exist_ok=True)
            torch.save(state, folders / name / f"rank{dist.get_rank()}.pt")

    return folders


@pytest.mark.parametrize("case", MIXED)
def test_a_mixture_is_refused_whatever_is_taken_from_it(case, folders, cli, path):
    for flags in (), ("--weights-only",), ("--table", "user"):
        result = cli("import", folders / case, path, *flags)
        assert_refused(result, path, 1, "rank0.pt", "rank1.pt", "give the files of one save")
    remedy = shlex.split(result.err[result.err.index("--skip") :].rstrip(")\n"))
    assert cli("import", folders / case, path, *remedy).status == 0


@pytest.mark.parametrize(
    ("case", "remedy"),
    [
        ("moments", "--weights-only"),
        ("trained", "--skip model.w"),
        ("no sign of one save", "--skip model.scale"),
    ],
)
def test_ranks_that_are_no_replicas_are_refused(case, remedy, folders, cli, path):
    assert_refused(cli("import", folders / case, path), path, 1, "rank 1's copy differs", remedy)
    assert cli("import", folders / case, path, *remedy.split()).status == 0


def test_files_whose_names_have_other_steps(folders, cli, tmp_path, path):
    for name, rank in ("step_100-r0.pt", 0), ("step_100-r1.pt", 1), ("step_200-r1.pt", 1):
        (tmp_path / name).write_bytes((folders / f"plain/rank{rank}.pt").read_bytes())
    first = tmp_path / "step_100-r0.pt"
    assert_refused(cli("import", first, tmp_path / "step_200-r1.pt", path), path, 1, "mixes two saves")
    assert cli("import", first, tmp_path / "step_100-r1.pt", path).status == 0


@pytest.mark.parametrize("sharding", ["row_wise", "table_wise"])
def test_a_fused_optimizers_step_gives_a_mixture_away(sharding, cli, tmp_path, path):
    ranks = [[0], [1]] if sharding == "table_wise" else [None, None]

    @on_ranks(2)
    def _():
        counter = fbgemm.CounterBasedRegularizationDefinition(fbgemm.CounterWeightDecayMode.ADAGRADW, 10)
        options = {
            "weight_decay_mode": fbgemm.WeightDecayMode.COUNTER,
            "counter_based_regularization": counter,
        }
        tables = [Table(name, sharding, rows=12, ranks=each) for name, each in zip("ab", ranks, strict=True)]
        job = Job(tables, "rowwise_adagrad", fused_params=options)
        for name in "xy":
            job.train([0])
            state = {"model": job.model.state_dict(), "optimizer": job.optimizer.state_dict()}
            torch.save(state, tmp_path / f"{name}{dist.get_rank()}.pt")

    for flags in (), ("--weights-only",):
        result = cli("import", tmp_path / "x0.pt", tmp_path / "y1.pt", path, *flags)
        assert_refused(result, path, 1, "is 1 in x0.pt and 2 in y1.pt")
    assert cli("import", tmp_path / "y0.pt", tmp_path / "y1.pt", path).status == 0


class Seen(nn.BatchNorm1d):
    def __init__(self):
        super().__init__(2)
        self.register_buffer("frequency", torch.zeros(3))
        self.seen = None

    def get_extra_state(self):
        return self.seen

    def set_extra_state(self, state):
        self.seen = state


def buffers_of(model):
    return {f"norm.{name}": buffer.numpy() for name, buffer in model.module.norm.named_buffers()}


def model_with_own_state():
    model = Job([Table("user")]).model
    model.module.norm = Seen()
    return model


@pytest.mark.parametrize("tool", ["torch.save", "snapshot"])
def test_what_ranks_have_of_their_own_is_kept(tool, tmp_path, path):
    (source := tmp_path / "source").mkdir()

    @on_ranks(2)
    def saved():
        rank, model = dist.get_rank(), model_with_own_state()
        torch.manual_seed(rank)
        for _ in range(1 + rank):
            model.module.norm(torch.randn(4, 2))
        model.module.norm.frequency += rank
        model.module.norm.seen = {f"id {rank}": 1, "all": 2}
        own = {"loss": 1.0 + rank, "rng": torch.get_rng_state(), "best_epoch": rank, "step_in_epoch": rank}
        own |= {"step": 7, "train_loader": {"epoch": rank, "_snapshot_step": rank}}
        own |= {"losses": torch.ones(1 + rank)}
        state = {"model": model.state_dict(), "run": own}
        save_with(tool, state, source) if tool == "snapshot" else torch.save(state, source / f"{rank}.pt")
        return buffers_of(model)

    report = embzarr.import_checkpoint(source, path)
    kept = {note.key for note in report.notes if "kept for its rank" in note.text}
    assert kept == {*saved[0], "norm._extra_state", "run"} and not report.warnings
    checkpoint = embzarr.open(path)
    assert embzarr.verify(path).ok and checkpoint.metadata["run"]["step"] == 7
    assert checkpoint.metadata["run"]["loss"] == {"by_rank": {0: 1.0, 1: 2.0}}
    assert checkpoint.metadata["run"]["losses"] == {"by_rank": {0: [1.0], 1: [1.0, 1.0]}}
    for key, replicas in checkpoint.state[":replicas"].items():
        np.testing.assert_array_equal(checkpoint.dense[key][...], saved[0][key])
        np.testing.assert_array_equal(replicas["value"]["others"], np.atleast_1d(saved[1][key]))

    @on_ranks(2)
    def loaded():
        load(path, model := model_with_own_state())
        return model.module.norm.seen, buffers_of(model)

    assert [seen for seen, _ in loaded] == [{"id 0": 1, "all": 2}, {"id 1": 1, "all": 2}]
    np.testing.assert_equal([buffers for _, buffers in loaded], saved)


def test_a_missing_rank_is_refused_though_it_held_no_table(cli, tmp_path, path):
    @on_ranks(2)
    def _():
        state = Job([Table("user", "table_wise", ranks=[0])]).model.state_dict()
        torch.save(state, tmp_path / f"{dist.get_rank()}.pt")

    assert_refused(cli("import", tmp_path / "0.pt", path), path, 1, "no file of rank 1", "--weights-only")
    assert cli("import", tmp_path / "0.pt", path, "--weights-only").status == 0


def test_folders_of_different_steps(cli, tmp_path, path):
    model = save_with("dcp", {USER: torch.ones(2, 2), "step": 100}, tmp_path / "model")
    for name, step in ("later", 200), ("same", 100):
        save_with("dcp", {"step": step}, tmp_path / name)
    assert_refused(cli("import", model, tmp_path / "later", path), path, 1, "mixes two saves", "of later")
    assert cli("import", model, tmp_path / "same", path).status == 0


def test_safetensors_parts_of_different_steps(cli, tmp_path, path):
    def part(name, key, step):
        safetensors.numpy.save_file({key: np.ones((2, 2))}, tmp_path / name, {"step": step, "host": name})
        return tmp_path / name

    first = part("a", USER, "100")
    assert_refused(cli("import", first, part("b", "w", "200"), path), path, 1, "100 in a and 200 in b")
    assert cli("import", first, part("b", "w", "100"), path).status == 0
    assert embzarr.open(path).metadata == {"step": "100", "host": {"by_file": {"a": "a", "b": "b"}}}
