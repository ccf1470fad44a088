"""Real Trainers on real ranks. A resumed run is compared with an unbroken one."""

import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.optim import lr_scheduler
from torch.utils.data import DataLoader, TensorDataset

pl = pytest.importorskip("lightning.pytorch", reason="needs Lightning: pip install 'embzarr[lightning]'")

import embzarr  # noqa: E402
import embzarr.torch  # noqa: E402
from embzarr.lightning import EmbzarrStrategy  # noqa: E402
from tests.support.ranks import Ranks  # noqa: E402

pytestmark = pytest.mark.slow
EPOCHS, BATCHES, BATCH = 4, 4, 12


class Ratings(pl.LightningModule):
    def __init__(self, dim=4, dropout=0.0, note=None):
        super().__init__()
        self.save_hyperparameters()
        self.user, self.drop, self.head = nn.Embedding(20, dim), nn.Dropout(dropout), nn.Linear(dim, 1)
        self.seen = []

    def loss(self, users, scores):
        return nn.functional.mse_loss(self.head(self.drop(self.user(users))).squeeze(1), scores)

    def training_step(self, batch, index):
        rates = [group["lr"] for group in self.trainer.optimizers[0].param_groups]
        self.seen.append((self.current_epoch, index, self.global_step, rates))
        return self.loss(*batch)

    def validation_step(self, batch, index):
        self.log("loss", self.loss(*batch), sync_dist=True)
        self.log("epoch_from_0", float(self.current_epoch))  # gets worse, so EarlyStopping counts
        self.log("rank", float(self.global_rank))

    def configure_optimizers(self):
        groups = [{"params": self.user.parameters(), "lr": 0.1}, {"params": self.head.parameters()}]
        adam = torch.optim.Adam(groups, lr=0.01)
        by_step = {"scheduler": lr_scheduler.LinearLR(adam, total_iters=14), "interval": "step"}
        return [adam], [by_step, lr_scheduler.StepLR(adam, step_size=3)]


class ShardedRatings(Ratings):
    def __init__(self):
        pl.LightningModule.__init__(self)
        self.model, self.seen = None, []

    def configure_model(self):
        from torch.distributed.optim import _apply_optimizer_in_backward
        from torchrec import EmbeddingBagCollection, EmbeddingBagConfig
        from torchrec.distributed import DistributedModelParallel, sharding_plan
        from torchrec.distributed.types import ShardingPlan

        if self.model is None:
            configs = [EmbeddingBagConfig(20, 4, "user", feature_names=["user"])]
            tables = EmbeddingBagCollection(configs, device=torch.device("meta"))
            _apply_optimizer_in_backward(torch.optim.Adagrad, tables.parameters(), {"lr": 0.1, "eps": 1e-4})
            choice = {"user": sharding_plan.row_wise()}
            plan = sharding_plan.construct_module_sharding_plan(tables, choice, device_type="cpu")
            self.model = DistributedModelParallel(
                Scorer(tables), device=torch.device("cpu"), plan=ShardingPlan({"tables": plan})
            )

    def loss(self, users, scores):
        return nn.functional.mse_loss(self.model(users), scores)

    def configure_optimizers(self):
        from torchrec.optim import CombinedOptimizer, KeyedOptimizerWrapper
        from torchrec.optim.optimizers import in_backward_optimizer_filter

        dense = dict(in_backward_optimizer_filter(self.model.named_parameters()))
        adam = KeyedOptimizerWrapper(dense, lambda parameters: torch.optim.Adam(parameters, lr=0.01))
        both = CombinedOptimizer([self.model.fused_optimizer, adam])
        return [both], [{"scheduler": lr_scheduler.LinearLR(both, total_iters=14), "interval": "step"}]


class Scorer(nn.Module):
    def __init__(self, tables):
        super().__init__()
        self.tables, self.head = tables, nn.Linear(4, 1)

    def forward(self, users):
        from torchrec import KeyedJaggedTensor

        found = self.tables(KeyedJaggedTensor(["user"], users, lengths=torch.ones_like(users)))
        return self.head(found["user"]).squeeze(1)


def loader(shuffle=False, batch=None, kind=DataLoader):
    """By default, the ranks together see the same batches on any world size."""
    users = torch.arange(BATCHES * BATCH) % 20
    return kind(
        TensorDataset(users, users % 3 - 1.0), batch or BATCH // dist.get_world_size(), shuffle=shuffle
    )


def trainer_for(*callbacks, strategy=None, **options):
    return pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy or EmbzarrStrategy(),
        callbacks=list(callbacks),
        enable_checkpointing=any(isinstance(each, pl.callbacks.ModelCheckpoint) for each in callbacks),
        enable_progress_bar=False,
        enable_model_summary=False,
        **{"max_epochs": EPOCHS, "logger": False} | options,
    )


def fit(folder, epochs, resume=None, kind=Ratings, arguments=(), batch=None):
    torch.manual_seed(1 if resume else 0)
    keeper = pl.callbacks.ModelCheckpoint(folder, monitor="loss", save_top_k=2, save_last=True)
    stopper = pl.callbacks.EarlyStopping("epoch_from_0", patience=10)
    trainer, model = trainer_for(keeper, stopper, max_epochs=epochs), kind(*arguments)
    trainer.fit(model, loader(shuffle=True, batch=batch), loader(), ckpt_path=resume)
    trainer.save_checkpoint(folder / "end")
    return {
        "seen": model.seen,
        "loss": trainer.callback_metrics["loss"].item(),
        "best": sorted(Path(path).name for path in keeper.best_k_models),
        "waited": stopper.wait_count,
    }


def fitted(model=None, *callbacks, **options):
    trainer = trainer_for(*callbacks, **{"max_epochs": 1} | options)
    trainer.fit(model or Ratings(), loader(), loader())
    return trainer


def values(path):
    checkpoint = embzarr.open(path)
    found = {key: table.weight[:] for key, table in checkpoint.tables.items()}
    found |= {key: dense[:] for key, dense in checkpoint.dense.items()}
    for key, entry in {**checkpoint.tables, **checkpoint.dense}.items():
        found |= {(key, name): slot[:] for name, slot in entry.optimizer.state.items()}
    return found


@pytest.fixture(scope="module")
def on():
    """Ranks of our own, since a Trainer changes its process."""
    started = {}

    def run(world, job, *arguments):
        ranks = started.pop(world, None) or Ranks(world)
        try:
            results = ranks.run(job, *arguments)
        except BaseException:
            ranks.stop()
            raise
        started[world] = ranks
        return results

    yield run
    for ranks in started.values():
        ranks.stop()


@pytest.mark.parametrize("world", [1, 2, 3])
@pytest.mark.parametrize("kind", [Ratings, ShardedRatings])
def test_two_processes_resume_on_any_number(on, tmp_path, kind, world):
    if kind is ShardedRatings:
        pytest.importorskip("torchrec")
    whole, run = tmp_path / "whole", tmp_path / "run"
    unbroken = on(2, fit, whole, EPOCHS, None, kind)[0]
    on(2, fit, run, 2, None, kind)
    for resumed in on(world, fit, run, EPOCHS, "last", kind):
        assert resumed["seen"] == unbroken["seen"][2 * BATCHES :]
        assert (resumed["best"], resumed["waited"]) == (unbroken["best"], EPOCHS - 1)
    assert sorted(os.listdir(run)) == sorted(os.listdir(whole)) == ["end", *unbroken["best"], "last.ckpt"]
    tolerance = 0 if world == 2 else 1e-4
    torch.testing.assert_close(values(run / "end"), values(whole / "end"), rtol=tolerance, atol=tolerance)
    last = embzarr.open(run / "last.ckpt")
    assert (last.step, last.metadata) == (EPOCHS * BATCHES, {"epoch": EPOCHS - 1})
    assert last.tables["user"].shape == (20, 4) and embzarr.verify(run / "last.ckpt").ok

    def validate():
        return trainer_for().validate(kind(), loader(), ckpt_path=whole / "last.ckpt", verbose=False)[0][
            "loss"
        ]

    assert on(world, validate) == pytest.approx([unbroken["loss"]] * world)


def test_dropout_and_shuffling_go_on_bit_for_bit(on, tmp_path):
    on(2, fit, tmp_path / "whole", EPOCHS, None, Ratings, (4, 0.5))
    on(2, fit, tmp_path / "run", 2, None, Ratings, (4, 0.5))
    on(2, fit, tmp_path / "run", EPOCHS, "last", Ratings, (4, 0.5))
    torch.testing.assert_close(values(tmp_path / "run/end"), values(tmp_path / "whole/end"), rtol=0, atol=0)


@pytest.mark.parametrize(("world", "batches"), [(1, 12), (3, 4)])
def test_an_epoch_may_change_its_length(on, tmp_path, world, batches):
    on(2, fit, tmp_path, 2, None, Ratings, (), 4)
    seen = on(world, fit, tmp_path, EPOCHS, "last", Ratings, (), 4)[0]["seen"]
    assert [each[:3] for each in seen] == [
        (2 + n // batches, n % batches, 12 + n) for n in range(2 * batches)
    ]


class CountingLoader(DataLoader):
    loaded = None

    def state_dict(self):
        return {"rank": dist.get_rank()}

    def load_state_dict(self, state):
        self.loaded = state


def test_a_loaders_position_in_the_middle_of_an_epoch(on, tmp_path):
    path = tmp_path / "step=6.ckpt"

    def train(steps, resume):
        keeper = pl.callbacks.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=6)
        trainer, model = trainer_for(keeper, max_steps=steps, use_distributed_sampler=False), Ratings()
        data = loader(batch=BATCH, kind=CountingLoader)
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", embzarr.CheckpointWarning)
            trainer.fit(model, data, ckpt_path=resume)
        return data.loaded, [each[:3] for each in model.seen], [str(each.message) for each in caught]

    on(2, train, 6, None)
    steps = [(1, 2, 6), (1, 3, 7), (2, 0, 8)]
    assert on(2, train, 9, path) == [({"rank": rank}, steps, []) for rank in range(2)]
    warning = "the world size has changed from 2 to 1, so the data loaders' positions were not restored"
    assert on(1, train, 9, path) == [(None, steps, [warning])]


def test_weights_only_skip_and_hyperparameters(on, path):
    def job():
        trainer = fitted(Ratings(6, note=Path("data")), strategy=EmbzarrStrategy(skip=["head.bias"]))
        with pytest.warns(embzarr.CheckpointWarning, match="'note' is saved as text"):
            trainer.save_checkpoint(path, weights_only=True)
        saved = embzarr.open(path)
        assert list(saved.dense) == ["head.weight"] and saved.tables["user"].optimizer is None
        hyperparameters = saved.rank_state["lightning"][0]["hyper_parameters"]
        assert hyperparameters == {"dim": 6, "dropout": 0.0, "note": "data"}

        model = Ratings(**hyperparameters)
        with pytest.raises(embzarr.MismatchError, match="head.bias.*strict_loading = False"):
            trainer_for().validate(model, loader(), ckpt_path=path)
        model.strict_loading = False
        trainer_for(precision="64-true").validate(model, loader(), ckpt_path=path, verbose=False)
        assert torch.equal(model.user.weight, trainer.lightning_module.user.weight.double())
        with pytest.raises(KeyError, match="contains only the model"):
            trainer_for().fit(model, loader(), ckpt_path=path)

    on(2, job)


def test_a_load_narrows_no_type_unless_it_is_asked_to(on, path):
    def job():
        trainer = fitted(precision="64-true")
        trainer.save_checkpoint(path)
        weight = trainer.lightning_module.user.weight
        assert not torch.equal(weight, weight.float().double())

        trainer_for(precision="64-true").validate(model := Ratings(), loader(), ckpt_path=path, verbose=False)
        assert torch.equal(model.user.weight, weight)
        with pytest.raises(embzarr.MismatchError, match=r"float64.*float32.*EmbzarrStrategy\(cast=True\)"):
            trainer_for().fit(Ratings(), loader(), ckpt_path=path)
        narrow = trainer_for(strategy=EmbzarrStrategy(cast=True))
        narrow.validate(model := Ratings(), loader(), ckpt_path=path, verbose=False)
        assert torch.equal(model.user.weight, weight.float())

    on(2, job)


def test_a_logger_that_would_upload_nothing_is_warned_of(on, tmp_path):
    def job():
        logger = pl.loggers.CSVLogger(tmp_path)
        fitted(logger=logger)
        logger._log_model = True  # as the W&B and MLflow loggers keep `log_model=`
        with pytest.warns(embzarr.CheckpointWarning, match="will upload none"):
            fitted(logger=logger)

    on(1, job)


def test_names_that_differ_by_rank_and_a_linked_last(on, tmp_path):
    def job():
        keeper = pl.callbacks.ModelCheckpoint(tmp_path, "{epoch}-{rank:.0f}", save_last="link")
        trainer = fitted(Ratings(), keeper, max_epochs=2)
        assert sorted(os.listdir(tmp_path)) == ["epoch=1-rank=0.ckpt", "last.ckpt"]
        model = Ratings()
        trainer_for().fit(model, loader(), ckpt_path=tmp_path / "last.ckpt")
        assert model.seen[0][:3] == (2, 0, 2 * BATCHES)
        trainer.save_checkpoint(tmp_path / "last.ckpt")

    on(2, job)
    assert not (tmp_path / "last.ckpt").is_symlink() and embzarr.verify(tmp_path / "epoch=1-rank=0.ckpt").ok


@pytest.mark.parametrize("renames", [0, 1])
def test_a_replacement_that_is_cut_short_loses_nothing(on, tmp_path, renames):
    def job():
        rename, calls = Path.rename, iter(range(2))

        def failing(path, target):
            if next(calls) == renames:
                raise OSError("the power is out")
            return rename(path, target)

        with mock.patch.object(Path, "rename", failing), pytest.raises(embzarr.StorageError, match="power"):
            fit(tmp_path, 2)
        loss = trainer_for().validate(Ratings(), loader(), tmp_path / "last.ckpt", verbose=False)[0]["loss"]
        assert (
            loss == trainer_for().validate(Ratings(), loader(), tmp_path / "epoch=1-step=8.ckpt")[0]["loss"]
        )
        assert fit(tmp_path, EPOCHS, "last")["seen"][0][:3] == (2, 0, 2 * BATCHES)

    on(2, job)
    assert [path.name for path in tmp_path.glob("last*")] == ["last.ckpt"]
    assert embzarr.open(tmp_path / "last.ckpt").step == EPOCHS * BATCHES


def test_a_failed_save_leaves_the_old_checkpoint(on, path):
    def job():
        trainer = fitted()
        trainer.save_checkpoint(path)
        save_id = embzarr.open(path).save_id
        trainer.lightning_module.on_save_checkpoint = lambda checkpoint: checkpoint.update(mine=object())
        with pytest.raises(embzarr.UsageError, match=r"\['mine'\] is a object.*no pickles"):
            trainer.save_checkpoint(path)
        return save_id

    assert on(2, job)[0] == embzarr.open(path).save_id
    assert embzarr.verify(path).ok and os.listdir(path.parent) == [path.name]


def test_only_checkpoints_are_replaced_removed_or_loaded(on, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "folder/notes").write_text("mine")
    torch.save({}, tmp_path / "file.ckpt")
    embzarr.torch.save(tmp_path / "bare", Ratings())

    def job():
        trainer = fitted()
        for name in ("folder", "file.ckpt"):
            with pytest.raises(embzarr.StorageError, match="already exists"):
                trainer.save_checkpoint(tmp_path / name)
        for name, message in {"file.ckpt": "no pickles", "bare": "no Trainer", "none": "not exist"}.items():
            with pytest.raises(embzarr.CheckpointError, match=message):
                trainer_for().fit(Ratings(), loader(), ckpt_path=tmp_path / name)
        trainer.save_checkpoint(tmp_path / "ours")
        if trainer.is_global_zero:
            shutil.copy(tmp_path / "folder/notes", tmp_path / "ours")
            trainer.strategy.remove_checkpoint(tmp_path / "none")
            for name, message in {
                "folder": "not removed",
                "file.ckpt": "not removed",
                "ours": "left",
            }.items():
                with pytest.warns(embzarr.CheckpointWarning, match=message):
                    trainer.strategy.remove_checkpoint(tmp_path / name)

    on(2, job)
    assert os.listdir(tmp_path / "folder") == os.listdir(tmp_path / "ours") == ["notes"]
    assert torch.load(tmp_path / "file.ckpt") == {}


def test_hooks_may_add_values_but_not_change_the_weights(on, path):
    def job():
        saved, loaded = Ratings(), Ratings()
        saved.on_save_checkpoint = lambda checkpoint: checkpoint.update(mine=torch.tensor(dist.get_rank()))
        fitted(saved).save_checkpoint(path)
        loaded.on_load_checkpoint = lambda checkpoint: loaded.seen.append(checkpoint["mine"])
        trainer_for().validate(loaded, loader(), ckpt_path=path, verbose=False)
        assert loaded.seen == [torch.tensor(dist.get_rank())]

        for hook in (lambda c: c["state_dict"].pop("head.bias"), lambda c: c.update(optimizer_states=[])):
            loaded.on_load_checkpoint = hook
            with pytest.raises(embzarr.UnsupportedError, match="in place"):
                trainer_for().fit(loaded, loader(), ckpt_path=path)
        with pytest.raises(embzarr.UnsupportedError, match="in place"):
            fitted(Ratings(), pl.callbacks.WeightAveraging()).save_checkpoint(path)

    on(1, job)


def test_parameters_beside_a_sharded_model_are_refused(on):
    pytest.importorskip("torchrec")

    def job():
        model = ShardedRatings()
        model.bias = nn.Parameter(torch.zeros(1))
        with pytest.raises(embzarr.UnsupportedError, match="nothing would keep 'bias' the same"):
            fitted(model)

    on(2, job)


def test_the_manuals_script_starts_its_own_processes(tmp_path):
    page = (Path(__file__).parents[2] / "docs/lightning.md").read_text()
    (tmp_path / "train.py").write_text(page.split("```python\n")[1].split("```")[0])
    environment = os.environ | {
        "MASTER_ADDR": "127.0.0.1",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }
    for devices, epochs, step in ((2, 2, 20), (1, 3, 40)):
        command = [sys.executable, "train.py", str(devices), str(epochs)]
        result = subprocess.run(
            command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=240
        )
        assert result.returncode == 0, result.stderr
        assert embzarr.open(tmp_path / "run/last.ckpt").step == step


class Normalised(Ratings):
    def __init__(self):
        super().__init__()
        self.drop = nn.BatchNorm1d(4)

    def configure_optimizers(self):
        adam = torch.optim.Adam([p for p in self.parameters() if p.requires_grad], lr=0.1)
        plateau = lr_scheduler.ReduceLROnPlateau(adam, patience=0)
        return {"optimizer": adam, "lr_scheduler": {"scheduler": plateau, "monitor": "epoch_from_0"}}


class Thawing(pl.callbacks.BaseFinetuning):
    def freeze_before_training(self, module):
        self.freeze(module.user)

    def finetune_function(self, module, epoch, optimizer):
        if epoch == 1:
            self.unfreeze_and_add_param_group(module.user, optimizer)


class Counting(pl.LightningDataModule):
    calls = 0

    def __init__(self, batch=6):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        self.calls += 1
        return loader()

    def val_dataloader(self):
        return loader()

    def state_dict(self):
        return {"calls": self.calls}

    def load_state_dict(self, state):
        self.calls = state["calls"]


@pytest.mark.parametrize(
    ("world", "callback"),
    [
        (2, lambda: pl.callbacks.Timer("01:00:00:00")),
        (1, Thawing),  # DDP would not keep what was frozen in step
        (2, lambda: pl.callbacks.StochasticWeightAveraging(0.05, swa_epoch_start=2)),
    ],
    ids=["plateau", "finetuning", "swa"],
)
def test_a_resumed_run_is_that_of_lightnings_own_strategy(on, tmp_path, world, callback):
    def job(name, strategy):
        for resume in (None, tmp_path / name / "epoch=2.ckpt"):
            torch.manual_seed(bool(resume))
            keeper = pl.callbacks.ModelCheckpoint(tmp_path / name, "{epoch}", save_top_k=-1)
            model, data = Normalised(), Counting()
            trainer = trainer_for(keeper, callback(), strategy=strategy(), max_epochs=5)
            trainer.fit(model, data, ckpt_path=resume)
        return model.state_dict(), model.seen, data.calls

    ours, theirs = (
        on(world, job, "ours", EmbzarrStrategy),
        on(world, job, "theirs", pl.strategies.DDPStrategy),
    )
    torch.testing.assert_close(ours, theirs, rtol=0, atol=0)
    assert ours[0][1][0][:3] == (3, 0, 3 * BATCHES) and ours[0][2] == 2
