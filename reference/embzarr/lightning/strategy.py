"""`EmbzarrStrategy`, and what it makes of Lightning's checkpoint dict."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any, NamedTuple, NoReturn

import lightning
from lightning.pytorch import LightningModule, Trainer
from lightning.pytorch.strategies import DDPStrategy

from embzarr import stack
from embzarr.array.codecs import check_compression
from embzarr.checkpoint.state import RankValues, StoredState
from embzarr.checkpoint.tree import Tree
from embzarr.errors import MismatchError, UnsupportedError, UsageError
from embzarr.format import dtypes
from embzarr.format.state import to_tagged
from embzarr.format.tagged import Tagged
from embzarr.lightning import paths
from embzarr.lightning.requeue import Requeue
from embzarr.messages import listed, warn
from embzarr.storage import Location
from embzarr.storage.base import DEFAULT_TIMEOUT
from embzarr.torch import load, save
from embzarr.torch.adapters.discovery import discover
from embzarr.torch.live.job import Job, patterns
from embzarr.torch.live.tensors import ARRAY_TYPES, on_host
from embzarr.torch.ranks.collective import collective_for

_NAME = "lightning"
"""In `rank_state`, of what is left of Lightning's checkpoint dict."""


class EmbzarrStrategy(DDPStrategy):
    """`DDPStrategy`, whose arguments it takes too, with every rank taking part in a save or a load.

    Args:
        compression, skip: As for `embzarr.torch.save`.
        cast: Load values that the module's type, under the Trainer's precision, cannot hold exactly.
    """

    def __init__(
        self, *, compression: str | None = None, skip: Iterable[str] = (), cast: bool = False, **options: Any
    ) -> None:
        super().__init__(**options)
        check_compression(compression)
        self._compression, self._skip, self._cast = compression, patterns(skip), cast
        self._resuming: _Resuming | None = None

    @property
    def _module(self) -> LightningModule:
        assert self.lightning_module is not None
        return self.lightning_module

    @property
    def _seconds(self) -> float:
        return self._timeout.total_seconds() if self._timeout else DEFAULT_TIMEOUT

    def setup(self, trainer: Trainer) -> None:
        if _shards_itself(self._module):
            # Outside `fit`, Lightning would copy rank 0's shards over those of the other ranks.
            tensors = [*self._module.named_parameters(), *self._module.named_buffers()]
            vars(self._module)["_ddp_params_and_buffers_to_ignore"] = [key for key, _ in tensors]
        super().setup(trainer)
        Requeue.attach(trainer, self._seconds)
        if not (self.is_global_zero and self._is_fitting):
            return
        for logger in trainer.loggers:
            if getattr(logger, "_log_model", False):
                warn(
                    f"{type(logger).__name__}(log_model=) uploads only files, and these checkpoints are "
                    "folders, so it will upload none; upload them yourself, or save to an object store"
                )

    def configure_ddp(self) -> None:
        if not _shards_itself(self._module):
            super().configure_ddp()

    def lightning_module_state_dict(self) -> Any:
        return _InPlace()

    def optimizer_state(self, optimizer: Any) -> Any:
        return _InPlace()

    def save_checkpoint(
        self, checkpoint: dict[str, Any], filepath: Location, storage_options: Any = None
    ) -> None:
        if storage_options is not None:
            raise UsageError("EmbzarrStrategy takes no storage_options; set a store's in the environment")
        _check_in_place(checkpoint.get("state_dict"), *checkpoint.get("optimizer_states", ()))
        is_whole = "optimizer_states" in checkpoint
        collective = collective_for(None, self._seconds)
        # A name may hold a metric, which differs by rank unless it is logged with sync_dist.
        path, replaced = collective.gather_broadcast(filepath, lambda given: paths.where_to_save(given[0]))
        try:
            save(
                path,
                self._module,
                self.optimizers if is_whole else [],
                scheduler=[config.scheduler for config in self.lr_scheduler_configs] if is_whole else None,
                rank_state={_NAME: _TrainerState(checkpoint)},
                rng=is_whole,
                skip=self._skip,
                step=self._module.global_step,
                metadata={"epoch": self._module.current_epoch},
                compression=self._compression,
                timeout=self._seconds,
            )
        except BaseException:
            if replaced and not collective.rank:
                with suppress(OSError):
                    paths.successor(replaced).rmdir()  # it only lent the save the old folder's permissions
            raise
        if replaced:
            collective.gather_broadcast(None, lambda _: paths.finish_replacing(replaced))

    def remove_checkpoint(self, filepath: Location) -> None:
        if self.is_global_zero:
            paths.remove(filepath)

    def load_checkpoint(self, checkpoint_path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning's `weights_only` restricts unpickling, of which there is none."""
        collective = collective_for(None, self._seconds)
        with collective.sharing_errors():
            tree = collective.gather_broadcast(checkpoint_path, lambda given: _open(given[0]))
            if not tree:
                return _NoCheckpoint({"pytorch-lightning_version": lightning.__version__})
            tree.store.await_commit()
            saved = RankValues(StoredState(tree), _NAME, on_host)
            same_ranks = len(saved) == collective.size
            checkpoint: dict[str, Any] = saved[collective.rank if same_ranks else 0]
            collective.barrier()
        self._resuming = _Resuming(tree, same_ranks)
        fit_loop = checkpoint.get("loops", {}).get("fit_loop", {}).get("state_dict", {})
        if not same_ranks and fit_loop.pop("combined_loader", None) and self._is_fitting:
            warn(
                f"the world size has changed from {len(saved)} to {collective.size}, so the data loaders' "
                "positions were not restored"
            )
        checkpoint["state_dict"] = _InPlace()
        if "optimizer_states" in checkpoint:
            checkpoint |= {"optimizer_states": _InPlace(), "lr_schedulers": _InPlace()}
        return checkpoint

    @property
    def _is_fitting(self) -> bool:
        return self._module.trainer.state.fn == "fit"

    def load_model_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        _check_in_place(checkpoint.get("state_dict"))
        # Lightning would do this only after the load, by when a type too narrow has rounded the values.
        self.precision_plugin.convert_module(self._module)
        self._load(strict=strict, weights_only=True)

    def load_optimizer_state_dict(self, checkpoint: Any) -> None:
        """The weights are read again. Hooks need them before there are optimizers, which load with them."""
        _check_in_place(checkpoint["optimizer_states"], checkpoint.get("lr_schedulers"))
        assert self._resuming
        self._load(
            optimizer=self.optimizers,
            scheduler=[config.scheduler for config in self.lr_scheduler_configs],
            rng=self._resuming.same_ranks,
            strict=self._module.strict_loading,
        )
        checkpoint["lr_schedulers"] = []  # Lightning would now load them by position

    def _load(self, **options: Any) -> None:
        assert self._resuming
        tree = self._resuming.tree
        path = tree.store.location
        cast = self._cast or self._needs_widening(tree)
        try:
            load(path, self._module, skip=self._skip, cast=cast, timeout=self._seconds, **options)
        except MismatchError as error:
            error.message = error.message.replace("strict=False", "strict_loading = False on the module")
            raise

    def _needs_widening(self, tree: Tree) -> bool:
        """Collective. Refuses any other change of type."""
        collective = collective_for(None, self._seconds)

        def compare(everyone: list[dict[str, str]]) -> bool:
            live = {key: dtype for types in everyone for key, dtype in types.items()}
            changed = [each for each in tree.listings() if live.get(each.key, each.dtype) != each.dtype]
            if narrowed := [each for each in changed if not dtypes.holds(live[each.key], each.dtype)]:
                saved = narrowed[0]
                raise MismatchError(
                    f"it was saved as {saved.dtype}, which the module's {live[saved.key]} cannot hold. "
                    "Give the Trainer the precision that it had, or pass EmbzarrStrategy(cast=True)",
                    table=saved.key,
                )
            return bool(changed)

        with collective.sharing_errors():
            job = Job(self._module, skip=self._skip)
            entries = discover(job, collective.size, loading=True).entries
            types = {key: each.entry.dtype for key, each in entries.items() if not job.skips(key)}
            return collective.gather_broadcast(types, compare)


class _Resuming(NamedTuple):
    tree: Tree
    same_ranks: bool


class _NoCheckpoint(dict[str, Any]):
    """Lightning reads the version from any checkpoint, and then restores nothing from one that is false."""

    def __bool__(self) -> bool:
        return False


def _open(path: Location) -> Tree | None:
    tree = paths.open_tree(path)
    if tree and _NAME not in StoredState(tree).manifest.rank_values:
        raise MismatchError(
            f"no Trainer saved {tree.store.location}; load it into the module with embzarr.torch.load()"
        )
    return tree


def _shards_itself(module: LightningModule) -> bool:
    """TorchRec's `DistributedModelParallel` has a DDP of its own, which leaves out the shards."""
    outside, pending, found = [], [("", module)], False
    each: Any
    while pending:
        prefix, each = pending.pop()
        if stack.is_torchrec(each, "DistributedModelParallel"):
            found = True
        elif stack.is_torchrec(each, "ShardedModule"):
            raise UnsupportedError("shard it with DistributedModelParallel", table=prefix.rstrip("."))
        else:
            outside += [prefix + name for name, p in each.named_parameters(recurse=False) if p.requires_grad]
            pending += [(f"{prefix}{name}.", child) for name, child in each.named_children()]
    if found and outside:
        raise UnsupportedError(
            f"nothing would keep {listed(outside)} the same on every rank; move every trainable parameter "
            "inside the DistributedModelParallel"
        )
    return found


class _InPlace:
    """Stands in Lightning's checkpoint dict for what goes straight between the live objects and the files."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise UnsupportedError(
            "EmbzarrStrategy saves and loads the module, its optimizers and its schedulers in place, so no "
            "hook or callback can use the checkpoint's state_dict, optimizer_states or lr_schedulers; "
            "EmbzarrStrategy(skip=[...]) leaves keys out"
        )

    __getitem__ = __setitem__ = __delitem__ = __contains__ = __iter__ = __len__ = _refuse
    keys = values = items = get = pop = update = copy = clear = _refuse


def _check_in_place(*values: Any) -> None:
    if not all(isinstance(value, _InPlace) for value in values):
        _InPlace()._refuse()


class _TrainerState:
    """The loops, callbacks, hyperparameters and data module, and whatever hooks have added."""

    def __init__(self, checkpoint: Mapping[str, Any]) -> None:
        self._checkpoint = checkpoint

    def state_dict(self) -> dict[str, Any]:
        values: dict[str, Any] = {}
        for key, value in self._checkpoint.items():
            if key in ("state_dict", "optimizer_states", "lr_schedulers"):
                values[key] = None
            elif key.endswith("hyper_parameters"):
                values[key] = {name: _hyperparameter(name, item) for name, item in value.items()}
            elif not key.endswith("hparams_type"):  # OmegaConf's class
                values[key] = value
        return values

    def load_state_dict(self, state_dict: Any) -> None:
        raise NotImplementedError("the Trainer restores these itself")


def _hyperparameter(name: str, value: Any) -> Any:
    """A resumed Trainer never reads them, so none is worth a failed save."""
    try:
        to_tagged(value, name, lambda each, _: Tagged("", None) if isinstance(each, ARRAY_TYPES) else None)
    except UsageError:
        warn(f"the hyperparameter {name!r} is saved as text, as a checkpoint holds no pickles")
        return str(value)
    return value
