"""torchmetrics' metrics, of whose state each rank holds a share that `compute` reduces."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import nn

from embzarr import stack

_MERGES: dict[str, Callable[[list[Any]], Any]] = {
    "dim_zero_sum": lambda values: torch.stack(values).sum(0, dtype=values[0].dtype),
    "dim_zero_max": lambda values: torch.stack(values).amax(0),
    "dim_zero_min": lambda values: torch.stack(values).amin(0),
}
# TorchRec's names for the same reductions.
_MERGES |= {"_state_reduction_sum": _MERGES["dim_zero_sum"], "_max_reduction": _MERGES["dim_zero_max"]}


class MetricState(NamedTuple):
    metric: Any
    name: str
    reduce: Callable[[list[Any]], Any] | None
    """None if the shares cannot be merged exactly."""

    def own(self, value: Any) -> Any:
        """Between `sync` and `unsync`, `value` is the total."""
        return self.metric._cache[self.name] if self.metric._is_synced else value

    def merged(self, shares: list[Any], first: Any) -> Any:
        """`first` is the first rank's share, whether or not it is among them."""
        assert self.reduce
        if shares:
            return self.reduce(shares)
        if not isinstance(default := self.metric._defaults[self.name], list):
            return default.to(self.metric.device, copy=True)
        # With an empty list a rank would sit out the gather that the others make.
        return [each.reshape(-1, *each.shape[1:])[:0] for each in first[:1] if isinstance(each, torch.Tensor)]


def is_metric(module: nn.Module) -> bool:
    return "Metric" in stack.class_names(module, "torchmetrics")


def share_groups(module: Any) -> None:
    """Of the metrics in a collection that have the same state, only the first is kept up to date."""
    if "MetricCollection" in stack.class_names(module, "torchmetrics"):
        module.values(copy_state=False)


def states_of(metric: Any, persistent: bool) -> dict[str, MetricState]:
    """Those that are in its `state_dict`, or the others."""
    # TorchRec's other states are sums over a window, which its own checkpoints begin anew as well.
    is_windowed = stack.is_torchrec(metric, "RecMetricComputation")
    merges = {
        name: _merge(metric, name) for name in metric._defaults if metric._persistent[name] or not is_windowed
    }
    is_exact = all(merges.values())  # a count means nothing without the mean that it goes with
    return {
        name: MetricState(metric, name, merge if is_exact else None)
        for name, merge in merges.items()
        if metric._persistent[name] == persistent
    }


def metrics_in(value: Any) -> Iterator[tuple[str, Any]]:
    """Those of one of the job's objects, each under its path there."""
    for path, module in value.named_modules() if isinstance(value, nn.Module) else ():
        share_groups(module)
        if is_metric(module):
            yield path, module


def capture(metric: Any) -> dict[str, Any]:
    """What its `state_dict` leaves out."""
    states = {name: each.own(getattr(metric, name)) for name, each in states_of(metric, False).items()}
    return {"updates": metric._update_count, "states": states}


def fits(metric: Any, saved: Mapping[str, Any]) -> bool:
    """A state may have broadcast from its default, but not from another number of classes."""
    defaults = {name: metric._defaults[name] for name in saved["states"] if name in metric._defaults}
    return defaults.keys() == saved["states"].keys() and all(
        isinstance(each, list) or each.numel() == 1 or each.shape == saved["states"][name].shape
        for name, each in defaults.items()
    )


def merged(
    metric: Any, shares: Sequence[Mapping[str, Any]], first: Mapping[str, Any]
) -> dict[str, Any] | None:
    """Several ranks' shares as one, or None if there is no such thing."""
    states = states_of(metric, False)
    if not all(each.reduce for each in states.values()):
        return None
    values = {
        name: each.merged([share["states"][name] for share in shares], first["states"][name])
        for name, each in states.items()
    }
    return {"updates": sum(share["updates"] for share in shares) or first["updates"], "states": values}


def restore(metric: Any, saved: Mapping[str, Any]) -> None:
    for name, value in saved["states"].items():
        setattr(metric, name, _on_device(value, metric.device))
    metric._update_count, metric._computed = saved["updates"], None


def _on_device(value: Any, device: torch.device) -> Any:
    if isinstance(value, list):
        return [_on_device(each, device) for each in value]
    return value.to(device) if isinstance(value, torch.Tensor) else value


def _merge(metric: Any, name: str) -> Callable[[list[Any]], Any] | None:
    if isinstance(metric._defaults[name], list):
        return _joined
    if name == "has_valid_update" and stack.is_torchrec(metric, "RecMetricComputation"):
        return _MERGES["dim_zero_max"]  # flags, which a lambda reduces with `any`
    return _MERGES.get(getattr(metric._reductions[name], "__name__", ""))


def _joined(shares: list[Any]) -> list[Any]:
    return [item for share in shares for item in share]
