"""Canonical optimizer state: slots, step and hyperparameters, fused or not."""

import numpy as np
import pytest
import torch
from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    LearningRateMode,
    WeightDecayMode,
)
from torchrec.distributed import comm_ops
from torchrec.optim.keyed import CombinedOptimizer, KeyedOptimizerWrapper
from torchrec.optim.warmup import WarmupOptimizer, WarmupPolicy, WarmupStage

import embzarr
from embzarr import CheckpointWarning, MismatchError
from embzarr.torchrec import CheckpointManager, load, save
from tests.support import optimizers
from tests.support.models import Job, Table, assert_same, place, trains_a_counter
from tests.support.optimizers import UNUSUAL
from tests.support.ranks import on_ranks

pytestmark = pytest.mark.stack


def record(path, table="t"):
    return embzarr.open(path).tables[table].optimizer


def set_step(job, step):
    for kernel in job.kernels():
        kernel.iter.fill_(step)
        kernel.iter_cpu.fill_(step)
    return job


@pytest.mark.parametrize("sequence", [False, True])
@pytest.mark.parametrize("kind", ["adam", "lamb", "partial_rowwise_adam", "partial_rowwise_lamb"])
def test_fused_adam_and_lamb_layouts(path, kind, sequence):
    @on_ranks(4)
    def _():
        options = {"lr": 0.02, "eps": 1e-4, "beta1": 0.8, "beta2": 0.95, "weight_decay": 0.25}
        # The last row-wise shard has one row, for which TorchRec reports wrong offsets.
        source = Job([Table("t", "row_wise")], kind, sequence=sequence, **options).randomize_state()
        set_step(source, 41).save(path)
        saved = record(path)
        assert (saved.kind, saved.step) == (kind, 41)
        assert (options | {"weight_decay_mode": "decoupled"}).items() <= saved.hyperparameters.items()
        assert saved.state["exp_avg_sq"].shape == (13, 1 if "partial" in kind else 16)

        target = set_step(Job([Table("t", "column_wise")], kind, sequence=sequence, seed=1), 500)
        target.load(path)
        np.testing.assert_array_equal(target.state("t", 0), source.state("t", 0))
        second = source.state("t", 1)
        np.testing.assert_array_equal(
            target.state("t", 1), np.tile(second, 4) if "partial" in kind else second
        )
        for kernel in target.kernels():
            assert (int(kernel.iter), int(kernel.iter_cpu)) == (41, 41)
            assert kernel.get_learning_rate() == pytest.approx(0.02)
            for name in ("eps", "beta1", "beta2", "weight_decay"):
                assert getattr(kernel.optimizer_args, name) == options[name]


@pytest.mark.parametrize("sequence", [False, True])
def test_dense_adam_passes_through_a_fused_kernel_and_trains_on(tmp_path, sequence):
    @on_ranks(2)
    def _():
        def build(sharding, **options):
            return Job([Table("t", sharding)], "adam", sequence=sequence, **options)

        original = build("data_parallel", betas=(0.8, 0.9)).train(range(3)).save(tmp_path / "dense")
        fused = build("row_wise", seed=1)
        fused.load_quietly(tmp_path / "dense")
        for slot in (0, 1):
            np.testing.assert_array_equal(fused.state("t", slot), original.state("t", slot))
        fused.save(tmp_path / "fused")
        resumed = build("data_parallel", seed=2, lr=0.5)
        resumed.load_quietly(tmp_path / "fused")
        assert_same(resumed.train(range(3, 6)).weights(), original.train(range(3, 6)).weights())


def test_a_table_joins_a_dense_group_of_another_lr_only_when_asked(tmp_path):
    @on_ranks(2)
    def _():
        def build(sharding):
            job = Job(
                [Table("t", sharding)], "adam", head=True, lr=0.01, dense_options={"lr": 0.001, "eps": 1e-3}
            )
            return job

        build("row_wise").randomize_state().save(tmp_path / "fused")
        assert record(tmp_path / "fused").hyperparameters["lr"] == 0.01

        replicated = build("data_parallel")
        untouched = replicated.values()
        with pytest.raises(MismatchError, match=r"lr 0\.01 and 0\.001.*keep_hyperparameters"):
            replicated.load(tmp_path / "fused")
        assert_same(replicated.values(), untouched)
        replicated.load(tmp_path / "fused", keep_hyperparameters=True)
        assert [group["lr"] for group in replicated.dense.param_groups] == [0.001]
        replicated.train([0]).save(tmp_path / "dense")
        assert record(tmp_path / "dense").hyperparameters["lr"] == 0.001

        fused = build("row_wise")
        with pytest.warns(CheckpointWarning, match=r"lr 0\.001 .*keep_hyperparameters.* 0\.01"):
            fused.load(tmp_path / "dense")
        assert fused.kernels()[0].get_learning_rate() == pytest.approx(0.001)
        assert int(fused.kernels()[0].iter) == 1

        kept = build("row_wise")
        kept.load(tmp_path / "dense", keep_hyperparameters=True)
        assert kept.kernels()[0].get_learning_rate() == pytest.approx(0.01)


def write_tables(path, kind, **tables):
    with embzarr.Writer(path) as writer:
        for name, (hyperparameters, step) in tables.items():
            values = np.ones((13, 16), np.float32)
            state = {"exp_avg": values, "exp_avg_sq": values} if kind == "adam" else {"sum": values[:, 0]}
            writer.add_table(
                name, values, optimizer=embzarr.OptimizerState(kind, state, hyperparameters, step)
            )


@pytest.mark.parametrize("lr", [0.2, 0.3])
def test_tables_that_share_a_kernel_on_any_rank_must_agree(path, lr):
    write_tables(
        path,
        "rowwise_adagrad",
        a=({"lr": 0.2, "eps": 0.5}, 3),
        b=({"lr": lr, "eps": float(np.float32(0.5))}, 9),
        c=({"lr": 0.2}, None),
    )

    @on_ranks(2)
    def _():
        # Rank 0's kernel holds a and c, which agree. But c's other shard is in rank 1's kernel, with b.
        ranks = {"a": [0, 0], "b": [1, 1], "c": [0, 1]}
        job = Job(
            [Table(name, "column_wise", ranks=r) for name, r in ranks.items()], "rowwise_adagrad", lr=0.7
        )
        if lr != 0.2:
            with pytest.raises(MismatchError, match=r"lr 0\.2 and 0\.3.*keeps the live 0\.7"):
                job.load(path)
            return
        assert "with no saved eps, it takes the 0.5" in str(job.load_quietly(path))
        (kernel,) = job.kernels()
        assert kernel.get_learning_rate() == pytest.approx(0.2)
        assert (kernel.optimizer_args.eps, int(kernel.iter)) == (0.5, 9)


def test_nulls_leave_the_live_values(path):
    write_tables(path, "rowwise_adagrad", t=({}, None))

    @on_ranks(2)
    def _():
        job = Job([Table("t")], "rowwise_adagrad", lr=0.7).train(range(2))
        job.load(path)
        assert (job.kernels()[0].get_learning_rate(), int(job.kernels()[0].iter)) == (pytest.approx(0.7), 2)


def test_different_steps_in_one_adam_kernel_are_refused(path):
    write_tables(path, "adam", a=({}, 3), b=({}, 4))

    @on_ranks(2)
    def _():
        job = Job([Table("a"), Table("b")], "adam")
        before = job.weights()
        with pytest.raises(MismatchError, match=r"step 3 .* at 4.*weights_only"):
            job.load(path)
        assert_same(job.weights(), before)
        apart = Job([Table("a"), Table("b", "column_wise", ranks=[0, 1])], "adam")
        apart.load(path)
        assert sorted(int(kernel.iter) for kernel in apart.kernels()) == [3, 4]


def test_weight_decay_is_recorded_as_it_acts(tmp_path):
    @on_ranks(2)
    def _():
        def decay(name):
            values = record(tmp_path / name).hyperparameters
            return values["weight_decay"], values["weight_decay_mode"]

        Job([Table("t")], "adagrad", weight_decay=0.1).save(tmp_path / "ignored")
        Job([Table("t", "data_parallel")], "adagrad", weight_decay=0.1).save(tmp_path / "dense")
        assert (decay("ignored"), decay("dense")) == ((0, "none"), (0.1, "l2"))
        with pytest.raises(MismatchError, match=r"weight_decay was 0.1 \(l2\), which this optimizer cannot"):
            Job([Table("t")], "adagrad", weight_decay=0.1).load(tmp_path / "dense")
        dense = Job([Table("t", "data_parallel")], "adagrad", weight_decay=0.1)
        with pytest.warns(CheckpointWarning, match="keeps the weight_decay 0 "):
            dense.load(tmp_path / "ignored")
        assert dense.dense.param_groups[0]["weight_decay"] == 0

        mode = {"weight_decay_mode": WeightDecayMode.DECOUPLE}
        source = Job([Table("t")], "rowwise_adagrad", weight_decay=0.5, fused_params=mode)
        source.train([0]).save(tmp_path / "decoupled")
        assert decay("decoupled") == (0.5, "decoupled")
        target = Job([Table("t", "table_wise")], "rowwise_adagrad")
        target.load(tmp_path / "decoupled")
        assert_same(target.train([1, 2]).weights(), source.train([1, 2]).weights(), 1e-6)


@trains_a_counter
def test_extra_slots_are_kept_and_refuse_other_column_bounds(path):
    @on_ranks(2)
    def _():
        def build(sharding, **options):
            counter = CounterBasedRegularizationDefinition(counter_halflife=4)
            mode = {"weight_decay_mode": WeightDecayMode.COUNTER, "counter_based_regularization": counter}
            return Job(
                [Table("t", sharding)], "rowwise_adagrad", fused_params=mode, weight_decay=0.1, **options
            )

        source = build("row_wise").train(range(3)).save(path)
        assert list(record(path).state) == ["sum", "prev_iter", "row_counter"]
        target = build("table_wise", seed=1)
        target.load(path)
        for slot in range(3):
            assert source.state("t", slot).any()
            np.testing.assert_array_equal(target.state("t", slot), source.state("t", slot))
        assert_same(target.train([3, 4]).weights(), source.train([3, 4]).weights(), 1e-6)
        with pytest.raises(
            MismatchError, match=r"'prev_iter' was saved for the column bounds.*reset_optimizer"
        ):
            build("column_wise").load(path)
        for sharding in ("row_wise", "data_parallel"):
            with pytest.raises(MismatchError, match="prev_iter"):
                Job([Table("t", sharding)], "rowwise_adagrad").load(path)


def counted(counter, weight_decay=0.1, sharding="row_wise"):
    mode = {
        "weight_decay_mode": WeightDecayMode.COUNTER,
        "counter_based_regularization": CounterBasedRegularizationDefinition(**counter),
    }
    return Job([Table("t", sharding)], "rowwise_adagrad", fused_params=mode, weight_decay=weight_decay)


@trains_a_counter
@pytest.mark.parametrize("weight_decay", [0.0, 0.1])
def test_the_settings_of_a_counter_are_restored(path, weight_decay):
    @on_ranks(2)
    def _():
        settings = {
            "counter_halflife": 4,
            "adjustment_iter": 1,
            "adjustment_ub": 0.5,
            "counter_weight_decay_mode": CounterWeightDecayMode.DECOUPLE,
            "learning_rate_mode": LearningRateMode.TAIL_ID_LR_DECREASE,
        }
        source = counted(settings, weight_decay).train(range(3)).save(path)
        assert record(path).hyperparameters["weight_decay_mode"] == "counter"
        target = counted({"counter_halflife": 100}, weight_decay)
        assert (target.key("t"), "counter_halflife from 100 to 4") in target.load(path).changed
        assert_same(target.train([3, 4, 5]).weights(), source.train([3, 4, 5]).weights())


def test_each_kernel_gets_its_own_max_counter_back_or_under_another_plan_the_largest(path):
    @on_ranks(2)
    def counters():
        source = counted({"counter_halflife": 4})
        source.kernels()[0].max_counter.fill_([10, 500][place()[0]])
        source.save(path)
        targets = [counted({"counter_halflife": 4}, sharding=each) for each in ("row_wise", "table_wise")]
        for target in targets:
            target.load(path)
        return [float(kernel.max_counter) for target in targets for kernel in target.kernels()]

    assert counters == [[10], [500, 500]]


def test_a_change_of_gradient_division_is_refused(path):
    @on_ranks(2)
    def _():
        comm_ops.set_gradient_division(False)
        Job([Table("t")]).save(path)
        comm_ops.set_gradient_division(True)
        with pytest.raises(MismatchError, match="gradient_division was False.*keep_hyperparameters"):
            Job([Table("t")]).load(path)
        Job([Table("t")]).load(path, keep_hyperparameters=True)


def test_an_lr_set_on_the_kernel_alone_is_saved(tmp_path):
    @on_ranks(2)
    def _():
        job = Job([Table("t")])
        for name, lr in (("first", 0.03), ("after a load", 0.04)):
            job.kernels()[0].set_learning_rate(lr)
            job.save(tmp_path / name).load(tmp_path / name)
            assert record(tmp_path / name).hyperparameters["lr"] == lr


@pytest.mark.parametrize("zero_grad_first", [True, False])
def test_warmup_resumes(path, zero_grad_first):
    """Without a zero_grad() before it, a step runs at the kernel's lr, which lags the schedule's."""

    @on_ranks(2)
    def _():
        def build(sharding, **options):
            job = Job([Table("t", sharding)], "adagrad", head=True, **options)
            stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=8, value=0.1)]
            job.optimizer = WarmupOptimizer(job.optimizer, stages, lr=0.2)
            return job

        def train(job, steps):
            for step in steps:
                (job.optimizer if zero_grad_first else job.dense).zero_grad()
                job.loss(step).backward()
                job.optimizer.step()
            return job

        source = train(build("row_wise"), range(3)).save(path)
        target = build("column_wise", seed=1)
        target.load(path)
        assert_same(train(target, range(3, 6)).values(), train(source, range(3, 6)).values(), 1e-5)


def test_schedulers_get_their_initial_lr_back(path):
    @on_ranks(2)
    def _():
        def train(job, scheduler, steps):
            for step in steps:
                job.train([step])
                scheduler.step()

        def schedule(job, last):
            return torch.optim.lr_scheduler.LambdaLR(job.optimizer, lambda step: 0.5**step, last)

        source = Job([Table("t")], "adagrad", head=True)
        train(source, scheduler := schedule(source, -1), range(2))
        source.save(path, step=2)
        train(source, scheduler, range(2, 4))
        target = Job([Table("t", "table_wise")], "adagrad", head=True, seed=1, lr=0.9)
        train(target, schedule(target, target.load(path).step - 1), range(2, 4))
        assert_same(target.values(), source.values(), 1e-5)


@pytest.mark.parametrize("kind", ["adam", "adagrad", "rowwise_adagrad"])
def test_sharded_tables_on_the_dense_kernel(path, kind):
    @on_ranks(2)
    def _():
        def build(first, second, **options):
            return Job(
                [Table("a", first, kernel="dense"), Table("b", second, kernel="dense")], kind, **options
            )

        source = build("row_wise", "column_wise").train(range(2)).save(path)
        target = build("table_wise", "column_wise", seed=1)
        target.load(path)
        assert_same(target.train([2, 3]).weights(), source.train([2, 3]).weights(), 1e-5)


TORCH_OPTIMIZERS = {
    "SGD": {"momentum": 0.9, "nesterov": True},
    "Adam": {"amsgrad": True},
    "AdamW": {},
    "Adagrad": {"lr_decay": 0.1, "initial_accumulator_value": 0.5},
    "RMSprop": {"centered": True, "momentum": 0.5},
    "NAdam": {},
    "Adafactor": {},
    "Adadelta": {},
    "ASGD": {},
    "Rprop": {},
}


@pytest.mark.parametrize("trained", [0, 2])
@pytest.mark.parametrize("name", TORCH_OPTIMIZERS)
def test_torch_optimizers_resume_bit_for_bit(path, name, trained):
    def build(seed, lr):
        job = Job([Table("t")], head=True, sharded=False, seed=seed)
        job.optimizer = getattr(torch.optim, name)(job.model.parameters(), lr=lr, **TORCH_OPTIMIZERS[name])
        return job

    source = build(0, 0.01).train(range(3)).save(path)
    target = build(1, 0.5).train(range(trained))
    target.load(path)
    assert_same(target.train(range(3, 6)).values(), source.train(range(3, 6)).values())


def test_no_state_is_invented_for_a_parameter_that_never_had_a_gradient(path):
    def build(frozen):
        model = torch.nn.Sequential(torch.nn.Linear(2, 2), torch.nn.Linear(2, 1))
        model[0].requires_grad_(not frozen)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.ones(2)).backward()
        optimizer.step()
        return model, optimizer

    save(path, *build(frozen=True))
    model, optimizer = build(frozen=False)
    load(path, model, optimizer)
    assert set(optimizer.state) == set(model[1].parameters())


def test_missing_optimizers_on_either_side_warn(tmp_path):
    @on_ranks(2)
    def _():
        job = Job([Table("t", "data_parallel")], "adagrad").train([0]).save(tmp_path / "with")
        save(tmp_path / "without", job.model)
        assert record(tmp_path / "without") is None
        with pytest.warns(CheckpointWarning, match="state was not loaded; pass the optimizer"):
            load(tmp_path / "with", job.model)
        with pytest.warns(CheckpointWarning, match="no optimizer was saved"):
            job.load(tmp_path / "without")
        assert not job.state("t").any()


def test_a_table_that_a_plan_unfuses_needs_its_optimizer_passed(tmp_path):
    @on_ranks(2)
    def _():
        Job([Table("t"), Table("u")], "adagrad").train([0]).save(tmp_path / "fused")
        job = Job([Table("t", "data_parallel"), Table("u")], "adagrad")
        with pytest.raises(MismatchError, match=r"bags\.t\.weight.*Pass the one that trains it"):
            load(tmp_path / "fused", job.model, job.model.fused_optimizer)
        job.train([0])
        for optimizer in (job.model.fused_optimizer, None):
            with pytest.raises(embzarr.UsageError, match=r"not passed has state for .*bags\.t\.weight"):
                CheckpointManager(tmp_path / "job", job.model, optimizer).save(1)


@pytest.mark.parametrize("name", [each.__name__ for each in UNUSUAL if each.__name__ != "Lookahead"])
def test_torchrecs_wrappers_around_an_unusual_optimizer(tmp_path, name):
    def build(sharding, seed):
        job = Job([Table("t", sharding, kernel="dense"), Table("u")], head=True, seed=seed)
        dense = KeyedOptimizerWrapper(dict(job.dense.params), lambda p: getattr(optimizers, name)(p, lr=0.01))
        stages = [WarmupStage(WarmupPolicy.LINEAR, max_iters=9, value=0.1)]
        job.dense = dense
        job.optimizer = CombinedOptimizer(
            [job.model.fused_optimizer, WarmupOptimizer(dense, stages, lr=0.01)]
        )
        return job

    @on_ranks(2)
    def _():
        for sharding in ("data_parallel", "row_wise"):
            first, resumed = build(sharding, 0).train(range(3)).save(tmp_path / sharding), build(sharding, 1)
            resumed.load(tmp_path / sharding)
            assert_same(resumed.train(range(3, 6)).values(), first.train(range(3, 6)).values())
        with pytest.raises(embzarr.UsageError, match="pass the outermost optimizer"):
            save(tmp_path / "inner", first.model, first.dense._optimizer)
        if name == "Nests":
            with pytest.raises(MismatchError, match=r"bags\.t\.weight.*'by_beta'.*cannot be cut"):
                build("row_wise", 1).load(tmp_path / "data_parallel")
            with pytest.raises(MismatchError, match=r"bags\.t\.weight.*own shard"):
                build("data_parallel", 1).load(tmp_path / "row_wise")
