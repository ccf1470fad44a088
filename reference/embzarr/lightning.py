"""A PyTorch Lightning strategy whose checkpoints are embzarr's, and resume on any number of processes."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from embzarr import stack
from embzarr.array.codecs import check_compression
from embzarr.checkpoint.state import RankValues, StoredState
from embzarr.checkpoint.tree import Tree
from embzarr.errors import CheckpointError, MismatchError, UnsupportedError, UsageError
from embzarr.format.state import to_tagged
from embzarr.format.tagged import Tagged
from embzarr.messages import listed, warn
from embzarr.storage import Location, open_store
from embzarr.storage.access import make_folder_like
from embzarr.storage.base import DEFAULT_TIMEOUT, writing
from embzarr.storage.local import LocalStore
from embzarr.storage.syscalls import sync_folder
from embzarr.storage.urls import without_secrets
from embzarr.torch import load, save
from embzarr.torch.collective import collective_for
from embzarr.torch.job import patterns
from embzarr.torch.tensors import ARRAY_TYPES, on_host

try:
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.strategies import DDPStrategy
except ImportError as error:
    message = f"embzarr.lightning needs Lightning: pip install 'embzarr[lightning]' ({error})"
    raise stack.StackError(message) from error

__all__ = ["EmbzarrStrategy"]

_NAME = "lightning"
"""In `rank_state`, of what is left of Lightning's checkpoint dict."""


class EmbzarrStrategy(DDPStrategy):
    """`DDPStrategy`, whose arguments it takes too, with every rank taking part in a save or a load.

    Args:
        compression, skip: As for `embzarr.torch.save`.
    """

    def __init__(self, *, compression: str | None = None, skip: Iterable[str] = (), **options: Any) -> None:
        super().__init__(**options)
        check_compression(compression)
        self._compression, self._skip = compression, patterns(skip)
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
        path, replaced = collective.gather_broadcast(filepath, lambda paths: _where_to_save(paths[0]))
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
                    _successor(replaced).rmdir()  # it only lent the save the old folder's permissions
            raise
        if replaced:
            collective.gather_broadcast(None, lambda _: _finish_replacing(replaced))

    def remove_checkpoint(self, filepath: Location) -> None:
        if self.is_global_zero:
            _remove(filepath)

    def load_checkpoint(self, checkpoint_path: Location, weights_only: bool | None = None) -> dict[str, Any]:
        """Lightning's `weights_only` restricts unpickling, of which there is none."""
        collective = collective_for(None, self._seconds)
        with collective.sharing_errors():
            tree = collective.gather_broadcast(checkpoint_path, lambda paths: _open(paths[0]))
            tree.store.await_commit()
            saved = RankValues(StoredState(tree), _NAME, on_host)
            same_ranks = len(saved) == collective.size
            checkpoint: dict[str, Any] = saved[collective.rank if same_ranks else 0]
            collective.barrier()
        self._resuming = _Resuming(tree.store.location, same_ranks)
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
        # Lightning gives a module its precision only after the weights have loaded, hence the cast.
        load(self._resuming.path, self._module, skip=self._skip, cast=True, timeout=self._seconds, **options)


class _Resuming(NamedTuple):
    path: str
    same_ranks: bool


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


def _local(path: Location) -> Path | None:
    """A link stands for itself, and not for the checkpoint that it leads to."""
    store = open_store(path)
    if not isinstance(store, LocalStore):
        return None
    return Path(path if os.path.islink(path) else store.location)


def _successor(path: Path) -> Path:
    """Under this name `ckpt_path="last"` finds it too, should the job die before it has taken its place."""
    return path.with_name(f"{path.stem}.embzarr-new{path.suffix}")


def _has_successor(path: Path) -> bool:
    return _successor(path).is_dir() and any(_successor(path).iterdir())


def _where_to_save(path: Location) -> tuple[Location, Path | None]:
    """And the path that the new checkpoint is then to take, if another has it."""
    local = _local(path)
    if local and _has_successor(local):
        _finish_replacing(local)
    if local and _is_replaceable(local):
        with writing(str(local)), suppress(FileExistsError):
            make_folder_like(str(_successor(local)), str(local))
        return _successor(local), local
    return path, None


def _is_replaceable(path: Path) -> bool:
    try:
        return path.is_symlink() or bool(Tree(open_store(path), explain=False))
    except CheckpointError:
        return False


def _finish_replacing(path: Path) -> None:
    save_id = Tree(open_store(_successor(path))).root.save_id
    old = path.with_name(f".{path.name}.{save_id}.replaced")
    with writing(str(path)):
        if _is_replaceable(path):
            path.rename(old)
        _successor(path).rename(path)
        sync_folder(str(path.parent))
    _remove(old)


def _remove(path: Location) -> None:
    """Only ever a checkpoint's own files. A failure is no reason to stop training."""
    local = _local(path)
    try:
        if local and local.is_symlink():
            local.unlink()
        elif not local or local.exists():
            tree = Tree(open_store(path), explain=False)
            tree.store.delete([file for file, _ in tree.files()])
            if local and local.exists():
                warn(f"{path} is left, with the files in it that were not the checkpoint's")
    except (CheckpointError, OSError) as error:
        warn(f"{without_secrets(str(path))} was not removed: {error}")


def _open(path: Location) -> Tree:
    local = _local(path)
    if local and local.is_file():
        raise UnsupportedError(
            f"{path} is a file, and EmbzarrStrategy loads no pickles; to start from the weights in one of "
            "Lightning's own checkpoints, build the module with load_from_checkpoint()"
        )
    tree = Tree(open_store(_successor(local) if local and _has_successor(local) else path))
    if _NAME not in StoredState(tree).manifest.rank_values:
        raise MismatchError(
            f"no Trainer saved {tree.store.location}; load it into the module with embzarr.torch.load()"
        )
    return tree
