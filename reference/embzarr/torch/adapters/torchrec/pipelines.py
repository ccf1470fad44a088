"""TorchRec's train pipelines, which fetch batches before they train on them, and may even look them up."""

import copy
import gc
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, MethodType
from typing import Any

from torch import nn

from embzarr.errors import UsageError
from embzarr.torch.live.classes import instances_of
from embzarr.torch.live.devices import Generators
from embzarr.torch.live.job import Job, is_stateful

_MOST_AHEAD = 16
_MODULE = "torchrec.distributed.train_pipeline.train_pipelines"


class PipelineLoader:
    """A loader whose state is its position after the last batch that a TorchRec pipeline has trained on.

    Give `iter()` of it to the pipeline's `progress`, and pass it in `rank_state=` in place of the loader.
    """

    def __init__(self, loader: Any, pipeline: Any) -> None:
        """`loader` is iterable, and has `state_dict()` and `load_state_dict()`."""
        if not is_stateful(loader):
            raise UsageError(f"a {type(loader).__name__} lacks state_dict() or load_state_dict()")
        _batches_ahead(pipeline)  # refuses a kind of pipeline that it does not know
        self._loader, self._pipeline = loader, pipeline
        self._before_fetches: deque[Any] = deque(maxlen=_MOST_AHEAD)

    def __iter__(self) -> Iterator[Any]:
        batches = iter(self._loader)
        state = self._position()
        for batch in batches:
            self._before_fetches.append(state)
            yield batch
            state = self._position()

    def _position(self) -> Any:
        return copy.deepcopy(self._loader.state_dict())

    def state_dict(self) -> Any:
        """The loader's state from before it gave the batches that are still in the pipeline."""
        if (ahead := _batches_ahead(self._pipeline)) > len(self._before_fetches):
            raise UsageError("the pipeline has batches that did not come from iter() of its PipelineLoader")
        return self._before_fetches[-ahead] if ahead else self._position()

    def load_state_dict(self, state: Any) -> None:
        """Call `iter()` anew after this."""
        self._before_fetches.clear()
        self._loader.load_state_dict(state)


def _batches_ahead(pipeline: Any) -> int:
    """How many it has fetched and not yet trained on."""
    if isinstance(getattr(pipeline, "batches", None), deque):
        return len(pipeline.batches)
    if hasattr(pipeline, "_cur_batch"):
        is_stepwise = type(pipeline).__name__ == "TrainPipelinePT2"
        return int(pipeline._cur_batch is not None and not is_stepwise)
    raise UsageError(f"embzarr cannot tell how far ahead a {type(pipeline).__name__} has fetched")


def has_looked_ahead(module: nn.Module) -> bool:
    """Whether a pipeline has already looked the next batch up in this sharded module."""
    context = getattr(vars(module).get("forward"), "_context", None)
    return bool(getattr(context, "embedding_a2a_requests", None))


def refuse_to_load() -> None:
    raise UsageError(
        "a train pipeline has already looked up its next batch, which would get rows from before the load; "
        "load before the pipeline's first step, or once its batches have run out"
    )


def check_loaders(job: Job, loading: bool) -> None:
    """Refuse to save a loader that is ahead of the training, or to load one behind a pipeline's back."""
    objects = {**job.state, **job.rank_state}
    objects = {name: each for name, each in objects.items() if _may_give_batches(each)}
    if not loading:
        objects = {name: each for name, each in objects.items() if not isinstance(each, PipelineLoader)}
    if objects and _may_have_pipeline(job.model, objects.values()) and _ahead_of(objects, job.model):
        gc.collect()  # so that a pipeline that the program has let go of does not count
        for name, ahead in _ahead_of(objects, job.model).items():
            if loading:
                raise UsageError(
                    f"a train pipeline holds {ahead} batches of {name!r}, and would train on them after "
                    "the load; load before the pipeline's first step, or once its batches have run out"
                )
            raise UsageError(
                f"{name!r} is {ahead} ahead of the batches that its train pipeline has trained on, and a "
                "resume would skip those; use embzarr.torchrec.PipelineLoader(loader, pipeline) in its place"
            )


def _may_have_pipeline(model: nn.Module, loaders: Iterable[Any]) -> bool:
    """This spares most jobs the search. All but the simplest pipeline replace a module's `forward`."""
    return any(map(_is_iterable, loaders)) or any("forward" in vars(each) for each in model.modules())


def _is_iterable(loader: Any) -> bool:
    return hasattr(loader, "__iter__") or hasattr(loader, "__next__")


def _ahead_of(loaders: Mapping[str, Any], model: nn.Module) -> dict[str, int]:
    pairs = ((name, pipeline) for pipeline in _pipelines_of(model) for name in loaders)
    return {name: _batches_ahead(pipeline) for name, pipeline in pairs if _feeds(loaders[name], pipeline)}


def _may_give_batches(value: Any) -> bool:
    return not isinstance(value, nn.Module | Generators) and not hasattr(value, "param_groups")


def _pipelines_of(model: nn.Module) -> list[Any]:
    """Nothing leads from a model to its pipeline, so only the collector can tell."""
    if not (module := sys.modules.get(_MODULE)):
        return []
    pipelines = instances_of(module.TrainPipelineBase, module.TrainPipelineSparseDist)
    return [
        each
        for each in pipelines
        if hasattr(each, "_model") and _batches_ahead(each) and _overlap(each._model, model)
    ]


def _overlap(a: nn.Module, b: nn.Module) -> bool:
    """A pipeline is often given a wrapper that adds the loss."""
    return not {id(each) for each in a.modules()}.isdisjoint(map(id, b.modules()))


def _feeds(loader: Any, pipeline: Any) -> bool:
    if isinstance(loader, PipelineLoader):
        return loader._pipeline is pipeline
    if (batches := getattr(pipeline, "_dataloader_iter", None)) is None:  # the simplest one does not keep it
        return _is_iterable(loader)
    seen, pending = set(), [batches]
    own = {
        id(loader),
        *(id(each) for each in getattr(loader, "__dict__", {}).values() if isinstance(each, Iterator)),
    }
    while pending:  # through wrappers such as generators, `map` and `islice`
        each = pending.pop()
        if id(each) in own:
            return True
        if id(each) not in seen and isinstance(each, Iterator | MethodType | CellType | tuple):
            seen.add(id(each))
            pending += getattr(each, "__dict__", {}).values() or gc.get_referents(each)
    return False
