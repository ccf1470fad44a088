"""Optimizers that keep more than slots: a resume equals the unbroken run, or is refused by name."""

import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

import embzarr
from embzarr import MismatchError, UnsupportedError, UsageError
from embzarr.torch import CheckpointManager, async_save, load, save
from tests.support import optimizers
from tests.support.optimizers import UNUSUAL, CountsInGroups, Elementwise, Lookahead
from tests.support.ranks import run

pytestmark = pytest.mark.stack


def build(make, seed=0, rows=20, dtype=torch.float32, **options):
    torch.manual_seed(seed)
    model = nn.ModuleDict({"item": nn.Embedding(rows, 6), "head": nn.Linear(6, 3)}).to(dtype)
    if dist.is_initialized():
        fully_shard(list(model.values()), mesh=init_device_mesh("cpu", (dist.get_world_size(),)))
    return model, make(list(model.parameters()), **options)


def train(model, optimizer, steps):
    for step in steps:
        for parameter in model.parameters():
            parameter.grad = (parameter.detach() * (step + 1)).square().clamp(max=2) - 1
        optimizer.step()
    values = [each.detach() for each in model.parameters()]
    return [each.full_tensor() if hasattr(each, "full_tensor") else each.clone() for each in values]


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


class TwoSided(Elementwise):
    """Its factors are not in C order, and one has a row and a column for each of the weight's rows."""

    def update(self, p, state, group):
        grad = p.grad.reshape(len(p), -1)
        left = state.setdefault("left", torch.eye(len(grad)).t().contiguous().t()).add_(grad @ grad.T)
        state["basis"] = [torch.linalg.qr(grad.T @ grad + 1)[0]]
        return (torch.linalg.solve(left, grad) @ state["basis"][0]).reshape(p.shape)


class WideAdam(torch.optim.Adam):
    """It has the known slots in another type, and one that Adam lacks."""

    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            mean, square = (
                optimizers.momentum(self.state[p], name, p.grad.float() ** n)
                for n, name in [(1, "exp_avg"), (2, "exp_avg_sq")]
            )
            p -= (0.01 * mean / (square.sqrt() + 1e-9)).to(p.dtype)


class AdamOfItsOwn(torch.optim.Adam):
    @torch.no_grad()
    def step(self):
        for p in self.param_groups[0]["params"]:
            p -= 0.1 * optimizers.momentum(self.state[p], "velocity", p.grad)


class Exotic(Elementwise):
    def update(self, p, state, group):
        noise = torch.rand(p.shape, generator=state.setdefault("generator", torch.Generator().manual_seed(1)))
        state["small"] = (state.get("small", noise).float() + noise).to(torch.float8_e4m3fn)
        state["wave"] = state.get("wave", 0) + torch.fft.fft(p.grad)
        state["sparse"] = [(state["sparse"][0].to_dense() + 1 if "sparse" in state else p.grad).to_sparse(1)]
        return state["small"].float() + state["wave"].real / 100 + state["sparse"][0].to_dense()


class MasterWeights:
    """No torch optimizer, and the one within trains copies."""

    def __init__(self, parameters):
        self.parameters, self.masters = parameters, [p.detach().double() for p in parameters]
        self.within = torch.optim.Adam(self.masters, lr=0.1)

    def step(self):
        for p, master in zip(self.parameters, self.masters, strict=True):
            master.grad = p.grad.double()
        self.within.step()
        for p, master in zip(self.parameters, self.masters, strict=True):
            p.data.copy_(master)

    def zero_grad(self):
        self.within.zero_grad()

    def state_dict(self):
        return {"masters": self.masters, "within": self.within.state_dict()}

    def load_state_dict(self, saved):
        self.within.load_state_dict(saved["within"])
        for master, values in zip(self.masters, saved["masters"], strict=True):
            master.copy_(values)


ALL = [*UNUSUAL, TwoSided, WideAdam, AdamOfItsOwn, Exotic, MasterWeights, torch.optim.Adafactor]


@pytest.mark.parametrize("make", ALL)
def test_a_resume_and_a_rollback_equal_the_unbroken_run(tmp_path, make):
    first = build(make)
    for step, steps in [(0, range(4)), (4, range(4, 8))]:
        async_save(tmp_path / str(step), *first, base=tmp_path / "0" if step else None)
        expected = train(*first, steps)
    embzarr.torch.release_memory()
    embzarr.archive(tmp_path / "4", tmp_path / "archived")
    for name, start, job in [("archived", 4, build(make, 1)), ("4", 4, first), ("0", 0, first)]:
        load(tmp_path / name, *job)
        assert_equal(train(*job, range(start, 8)), expected)


@pytest.mark.parametrize("make", [WideAdam, optimizers.KeepsOtherTypes, torch.optim.NAdam, Lookahead])
def test_state_keeps_its_own_type_beside_half_precision_weights(path, make):
    first, resumed = (build(make, seed, dtype=torch.bfloat16) for seed in (0, 1))
    train(*first, range(4))
    save(path, *first)
    load(path, *resumed)
    assert_equal(train(*resumed, range(4, 8)), train(*first, range(4, 8)))


def test_elementwise_state_of_any_form_moves_to_another_world_size(tmp_path):
    def start():
        for number, make in enumerate(UNUSUAL):
            train(*(job := build(make)), range(4))
            save(tmp_path / str(number), *job)
            yield train(*job, range(4, 8))

    def resume():
        for number, make in enumerate(UNUSUAL):
            load(tmp_path / str(number), *(job := build(make, 1)))
            yield train(*job, range(4, 8))

    expected = run(2, lambda: list(start()))[0]
    for found in (*run(3, lambda: list(resume())), list(resume())):
        assert_equal(found, expected)


class LocalNorms(Elementwise):
    def update(self, p, state, group):
        local = p.grad.to_local() if dist.is_initialized() else p.grad
        state["norms"] = [*state.get("norms", [])[-2:], local.norm(dim=0)]
        local *= 1 / (1 + sum(each.sum() for each in state["norms"]))
        return p.grad


def test_state_of_a_ranks_own_shard_resumes_under_that_plan_and_is_refused_under_another(path):
    def start():
        first, resumed = (build(LocalNorms, seed) for seed in (0, 1))
        train(*first, range(3))
        save(path, *first)
        load(path, *resumed)
        assert_equal(train(*resumed, range(3, 6)), train(*first, range(3, 6)))

    def resume():
        before = train(*(job := build(LocalNorms, 1)), [])
        with pytest.raises(MismatchError, match=r"item\.weight.*each rank's own shard.*reset_optimizer=True"):
            load(path, *job)
        assert_equal(train(*job, []), before)
        assert "own shard" in str(load(path, *job, reset_optimizer=True).initialised) and not job[1].state

    run(2, start), run(3, resume), resume()


@pytest.mark.parametrize("options", [{"grow": True}, {"ids": {"item": range(20, 0, -1)}}])
def test_state_that_does_not_go_by_row_is_refused_when_rows_change(path, options):
    train(*(first := build(TwoSided)), range(2))
    save(path, *first, ids={"item": range(20)})
    job = build(TwoSided, rows=24)
    with pytest.raises(MismatchError, match=r"item\.weight.*'left'.*reset_optimizer=True"):
        load(path, *job, **options)
    load(path, *job, **options, reset_optimizer=True)
    assert set(job[1].state) == set(job[0].head.parameters())


def test_a_wrappers_state_is_dropped_or_begun_only_when_asked(tmp_path):
    for name, make in [("wrapped", Lookahead), ("plain", torch.optim.Adam)]:
        train(*(job := build(make)), range(2))
        save(tmp_path / name, *job)
    for name, make in [("wrapped", torch.optim.Adam), ("plain", Lookahead)]:
        with pytest.raises(MismatchError, match=r"'Lookahead'.*reset_optimizer=True"):
            load(tmp_path / name, *(job := build(make, 1)))
        load(tmp_path / name, *job, reset_optimizer=True)
    model, wrapper = job
    assert all(wrapper.inner.state[p]["step"] == 2 for p in model.parameters())
    assert all(torch.equal(wrapper.state[p]["slow"], p) for p in model.parameters())


def test_keep_hyperparameters_keeps_settings_and_restores_counters(path):
    train(*(first := build(CountsInGroups)), range(5))
    save(path, *first)
    load(path, *(job := build(CountsInGroups, lr=0.7)), keep_hyperparameters=True)
    (ours,), (theirs,) = job[1].param_groups, first[1].param_groups
    assert (ours["lr"], ours["k"], ours["total"]) == (0.7, 5, theirs["total"])


def test_a_wrappers_counter_in_the_groups_of_torchs_optimizer_is_no_setting(path):
    first, resumed = build(Lookahead), build(Lookahead, lr=0.7)
    first[1].param_groups[0]["since_sync"], resumed[1].param_groups[0]["since_sync"] = 2, 0
    save(path, *first)
    load(path, *resumed, keep_hyperparameters=True)
    assert [resumed[1].param_groups[0][name] for name in ("lr", "since_sync")] == [0.7, 2]


def test_state_in_one_vector_over_all_parameters_needs_them_as_they_were(path):
    def lbfgs(order):
        model, optimizer = build(lambda parameters: torch.optim.LBFGS(parameters[::order], max_iter=3))
        optimizer.step(lambda: (loss := model.head(model.item.weight).square().sum()).backward() or loss)
        return model, optimizer

    save(path, *lbfgs(-1), ids={"item": range(20)})
    load(path, *lbfgs(-1))
    for order, ids, message in [(1, None, "by position"), (-1, {"item": range(20)[::-1]}, "one vector")]:
        with pytest.raises(MismatchError, match=f"'LBFGS'.*{message}"):
            load(path, *lbfgs(order), ids=ids)


def test_numpy_numbers_are_recorded_as_hyperparameters(path):
    save(path, *build(torch.optim.Adam, lr=np.float64(0.5), eps=np.float64(0.25)))
    checkpoint = embzarr.open(path)
    assert checkpoint.tables["item"].optimizer.hyperparameters["eps"] == 0.25 and not checkpoint.state


def test_an_object_that_would_need_a_pickle_is_refused_by_its_place(path):
    model, optimizer = build(Elementwise)
    optimizer.state[model.head.bias]["helpers"] = [object()]
    with pytest.raises(
        UnsupportedError, match=r"Elementwise optimizer's state of 'head.bias'\['helpers'\]\[0\]"
    ):
        save(path, model, optimizer)
    assert not path.exists()


def test_an_optimizer_that_was_left_out_is_an_error(tmp_path):
    def two(seed):
        model, _ = build(Elementwise, seed)
        return model, [torch.optim.Adam(part.parameters()) for part in model.values()]

    model, (sparse, dense) = two(0)
    train(model, sparse, [0]), train(model, dense, [0])
    with pytest.raises(
        UsageError, match=r"Adam that was not passed has state for 'head.weight', 'head.bias'"
    ):
        CheckpointManager(tmp_path / "job", model, sparse).save(1)
    save(tmp_path / "apart", model, sparse, state={"dense": dense})
    save(tmp_path / "both", model, [sparse, dense])
    model, (sparse, dense) = two(1)
    with pytest.raises(MismatchError, match=r"head\.weight.*Pass the one that trains it"):
        load(tmp_path / "both", model, sparse)


def test_parameters_that_are_not_trained_are_no_error(tmp_path):
    model, earlier = build(torch.optim.Adam)
    train(model, earlier, [0])
    save(tmp_path / "pretrained", model, earlier)
    model["target"] = nn.Linear(6, 3)
    head = torch.optim.Adam(model.head.parameters())
    forgotten = torch.optim.Adam(model.item.parameters())
    train(model, forgotten, [0])
    forgotten.cycle = forgotten
    gc.disable()
    try:
        del forgotten
        report = load(tmp_path / "pretrained", model, head, skip=["target"])
    finally:
        gc.enable()
    assert "item.weight" in dict(report.skipped)
    train(model, head, [1])
    save(tmp_path / "tuned", model, head)
    assert embzarr.open(tmp_path / "tuned").tables["item"].optimizer is None


def named(model):
    return nn.ModuleDict({"embeddings": nn.ModuleDict({"item": model.item}), "head": model.head})


@pytest.mark.parametrize("make", [torch.optim.AdamW, torch.optim.NAdam, torch.optim.SGD])
def test_imported_state_is_matched_by_position(tmp_path, make):
    def grouped(parameters, lr=0.1):
        return make([{"params": parameters[:0:-1]}, {"params": parameters[:1], "lr": lr / 2}], lr=lr)

    train(*(first := build(grouped)), range(3))
    torch.save({"model": named(first[0]).state_dict(), "all": [first[1].state_dict()]}, tmp_path / "old.pt")
    embzarr.import_checkpoint(tmp_path / "old.pt", tmp_path / "new")
    model, optimizer = build(grouped, 1, lr=0.5)
    assert not load(tmp_path / "new", named(model), optimizer).skipped
    assert_equal(train(model, optimizer, range(3, 6)), train(*first, range(3, 6)))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda p: torch.optim.Adam(p[::-1]), "exp_avg of .* at its position"),
        (torch.optim.Adagrad, "exp_avg of .* at its position"),
        (lambda p: torch.optim.Adam([{"params": p[:1]}, {"params": p[1:]}]), r"groups of \[3\].*\[1, 2\]"),
    ],
)
def test_imported_state_that_does_not_fit_its_positions_is_refused(tmp_path, make, message):
    train(*(first := build(torch.optim.Adam)), range(3))
    torch.save(
        {"model": named(first[0]).state_dict(), "optimizer": first[1].state_dict()}, tmp_path / "old.pt"
    )
    embzarr.import_checkpoint(tmp_path / "old.pt", tmp_path / "new")
    model, optimizer = build(make, 1)
    with pytest.raises(MismatchError, match=f"{message}.*reset_optimizer=True"):
        load(tmp_path / "new", named(model), optimizer)
