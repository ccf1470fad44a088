"""An optimizer's values as data that the state node can hold, and back.

A mapping with the member ":type" stands for what the node has no tag for. No class is ever imported, and only
kinds of class that hold nothing but data are built.
"""

import enum
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard
from torch.distributed.tensor import zeros as distributed_zeros

from embzarr.array.source import ArraySource
from embzarr.errors import MismatchError, UnsupportedError
from embzarr.format import dtypes, state
from embzarr.format.geometry import Shape
from embzarr.format.rules import MAX_JSON_DEPTH, Rule, broken
from embzarr.format.state import Path
from embzarr.torch.live.classes import with_subclasses
from embzarr.torch.live.shards import has_boxes, is_distributed, torch_dtype
from embzarr.torch.live.tensors import axis_order, empty_in_order, part_at

TYPE = ":type"
_FACTORIES: dict[str, Any] = {each.__name__: each for each in (int, float, list, dict, set)}
_COLLECTIONS: dict[str, Any] = {"set": set, "frozenset": frozenset, "size": torch.Size}


@dataclass
class Encoder:
    parameters: Mapping[int, str]
    """The key of each of the model's parameters, by its id."""
    owner: Callable[[torch.Tensor], str | None]
    """The key of the parameter that a tensor is state of."""
    where: str
    is_local: bool = False
    """Set once a value has been met that means something only on this rank."""
    as_local: bool = False
    """Take each DTensor as this rank's part of it."""

    def data(self, value: Any, path: Path = ()) -> Any:
        if len(path) > MAX_JSON_DEPTH // 4:
            raise self._refusal(path[:4], "is nested too deeply, or contains itself")
        if isinstance(value, torch.Tensor):
            if id(value) in self.parameters:
                return {TYPE: "parameter", "key": self.parameters[id(value)]}
            return self._tensor(value, self.owner(value), path)
        if isinstance(value, enum.Enum):
            return {TYPE: "enum", "class": _class_name(type(value)), "name": value.name}
        if type(value) is int and value in self.parameters:
            return {TYPE: "parameter_id", "key": self.parameters[value]}
        if value is None or isinstance(value, bool | int | float | str | bytes | np.generic | np.ndarray):
            return value
        if isinstance(value, Mapping):
            return self._mapping(value, path)
        if isinstance(value, list | tuple | deque | set | frozenset):
            return _collection(value, [self.data(item, (*path, i)) for i, item in enumerate(value)])
        if isinstance(value, torch.dtype | torch.device):
            return {TYPE: type(value).__name__, "name": str(value).removeprefix("torch.")}
        if isinstance(value, torch.Generator):
            return {TYPE: "generator", "device": value.device.type, "state": bytes(value.get_state().numpy())}
        raise self._refusal(path, f"is a {type(value).__name__}, and a checkpoint holds no pickles")

    def _refusal(self, path: Path, fault: str) -> UnsupportedError:
        return UnsupportedError(f"{state.place(self.where, path)} {fault}")

    def _mapping(self, value: Mapping[Any, Any], path: Path) -> Any:
        pairs = [
            [self.data(name, path), self.data(item, (*path, _label(name)))] for name, item in value.items()
        ]
        if isinstance(value, defaultdict) and value.default_factory is not None:
            if value.default_factory not in _FACTORIES.values():
                raise self._refusal(path, "is a defaultdict with a function of its own")
            return {
                TYPE: "mapping",
                "pairs": pairs,
                "factory": getattr(value.default_factory, "__name__", ""),
            }
        if not all(_is_key(name) for name, _ in pairs):
            return {TYPE: "mapping", "pairs": pairs}
        kind: Any = type(value) if type(value) in (OrderedDict, Counter) else dict
        return kind(dict(map(tuple, pairs)))

    def _tensor(self, value: torch.Tensor, owner: str | None, path: Path) -> dict[str, Any]:
        node: dict[str, Any] = {TYPE: "tensor", "of": owner, "shape": list(value.shape)}
        if isinstance(value, DTensor):
            node["placements"] = [self._placement(each, path) for each in value.placements]
            if self.as_local or not has_boxes(value):
                self.is_local = True
                return node | {TYPE: "local", "value": self._tensor(value._local_tensor, None, path)}
        elif hasattr(value, "__tensor_flatten__"):
            names, context = value.__tensor_flatten__()
            inner = {name: self._tensor(getattr(value, name), None, (*path, name)) for name in names}
            details = {"class": _class_name(type(value)), "strides": list(value.stride()), "inner": inner}
            return node | {TYPE: "subclass", "context": self.data(context, path), **details}
        elif value.is_sparse:
            node["sparse_axes"], value = value.sparse_dim(), value.to_dense()
        elif not has_boxes(value):
            raise self._refusal(path, f"is a {value.layout} {type(value).__name__}, which hides its values")
        elif order := axis_order(value):
            node["axes"] = order
        if not dtypes.is_known(value.dtype):
            if is_distributed(value):
                raise self._refusal(path, f"is a sharded tensor of {value.dtype}, which the format lacks")
            node["dtype"] = str(value.dtype).removeprefix("torch.")
            value = value.detach().resolve_conj().unsqueeze(-1).contiguous().view(torch.uint8)
        return node | {"value": value}

    def _placement(self, placement: Any, path: Path) -> int | str | None:
        if type(placement) not in (Shard, Replicate, Partial):
            raise self._refusal(path, f"has the placement {placement!r}")
        return getattr(placement, "dim", getattr(placement, "reduce_op", None))


def _label(name: Any) -> Any:
    return "a parameter" if isinstance(name, torch.Tensor) else name


def _is_key(name: Any) -> bool:
    return all(map(_is_key, name)) if isinstance(name, tuple) else name != TYPE and not isinstance(name, dict)


def _collection(value: Any, items: list[Any]) -> Any:
    if isinstance(value, deque):
        return {TYPE: "deque", "items": items, "maxlen": value.maxlen}
    if hasattr(value, "_fields"):
        return {TYPE: "namedtuple", "class": _class_name(type(value)), "items": items}
    if name := next((name for name, cls in _COLLECTIONS.items() if isinstance(value, cls)), None):
        return {TYPE: name, "items": items}
    return items if isinstance(value, list) else tuple(items)


def _class_name(cls: type) -> str:
    return f"{cls.__module__}:{cls.__qualname__}"


def tensors_in(data: Any) -> Iterator[dict[str, Any]]:
    """The outermost mappings that stand for tensors."""
    if isinstance(data, dict) and data.get(TYPE) in ("tensor", "local", "subclass"):
        yield data
    elif isinstance(data, dict | list | tuple):
        for item in data.values() if isinstance(data, dict) else data:
            yield from tensors_in(item)


class SavedTensor(NamedTuple):
    """Stands in the data for a tensor that has not been read."""

    source: ArraySource
    is_on_device: bool


@dataclass
class Decoder:
    """Builds values whose tensors are filled later."""

    parameters: Mapping[str, torch.Tensor]
    """The optimizer's, by saved key."""
    shape_for: Callable[[Mapping[str, Any]], Shape]
    """The shape that a saved tensor has now, as its parameter may have other rows."""
    fill: Callable[[Mapping[str, Any], torch.Tensor, bool], None]
    """Takes a tensor's mapping, its memory, and whether that is the optimizer's own."""
    finish: list[Callable[[], object]]
    """To be called once the tensors are filled."""

    def value(self, data: Any, live: Any = None) -> Any:
        """Tensors that `live` has in the same place are filled where they are, if they fit."""
        if isinstance(data, list | tuple):
            return type(data)(self.value(item, part_at(live, (i,))) for i, item in enumerate(data))
        if not isinstance(data, dict):
            return data
        if TYPE not in data:
            held = live if isinstance(live, Mapping) else {}
            return type(data)({name: self.value(item, held.get(name)) for name, item in data.items()})
        match data[TYPE]:
            case "tensor":
                return self._tensor(data, live)
            case "local" | "subclass":
                return self._wrapper(data)
            case "parameter" | "parameter_id":
                if (parameter := self.parameters.get(data["key"])) is None:
                    raise MismatchError(
                        "the optimizer's state names it, and no longer has it", table=data["key"]
                    )
                return parameter if data[TYPE] == "parameter" else id(parameter)
            case "mapping":
                mapping = {self.value(name): self.value(item) for name, item in data["pairs"]}
                return defaultdict(_FACTORIES[data["factory"]], mapping) if "factory" in data else mapping
            case "deque":
                return deque(self.value(data["items"]), data["maxlen"])
            case "set" | "frozenset" | "size":
                return _COLLECTIONS[data[TYPE]](self.value(data["items"]))
            case "namedtuple":
                return tuple.__new__(_class_named(data["class"], tuple, "_fields"), self.value(data["items"]))
            case "enum":
                return _class_named(data["class"], enum.Enum, "__members__")[data["name"]]
            case "dtype" if isinstance(getattr(torch, data["name"], None), torch.dtype):
                return torch_dtype(data["name"])
            case "device":
                return live if isinstance(live, torch.device) else torch.device(data["name"])
            case "generator":
                saved = torch.frombuffer(bytearray(data["state"]), dtype=torch.uint8)
                device = "cpu" if data["device"] == "cpu" else self._parameter(data).device
                return torch.Generator(device).set_state(saved)
        raise UnsupportedError(f"the optimizer's state has a {data[TYPE]!r:.80}; upgrade embzarr")

    def _parameter(self, node: Mapping[str, Any]) -> torch.Tensor:
        """The one that the tensor is state of, or else any, as they are on the optimizer's device."""
        return self.parameters.get(node.get("of") or "", next(iter(self.parameters.values())))

    def _tensor(self, node: Mapping[str, Any], live: Any) -> torch.Tensor:
        saved: SavedTensor = node["value"]
        as_bytes = "dtype" in node  # a type that the format lacks is stored with a last axis of bytes
        stored = saved.source.shape[:-1] if as_bytes else saved.source.shape
        if (stored or (1,)) != (tuple(node["shape"]) or (1,)):
            raise broken(Rule.STATE_ARRAYS, f"an optimizer's tensor of {node['shape']} is stored as {stored}")
        parameter, shape = self._parameter(node), self.shape_for(node)
        dtype = torch_dtype(node.get("dtype", saved.source.dtype))
        is_reused = isinstance(live, torch.Tensor) and has_boxes(live) and not live.is_sparse
        is_reused = is_reused and (live.shape, live.dtype) == (shape, dtype) and not as_bytes
        if is_reused and "sparse_axes" not in node:
            tensor: torch.Tensor = live
        elif "placements" in node and isinstance(parameter, DTensor):
            tensor = distributed_zeros(shape, dtype=dtype, **_layout(node, parameter))
        elif isinstance(parameter, DTensor) and node["of"] and parameter.shape == shape:
            tensor = torch.zeros_like(parameter, dtype=dtype)
        else:
            device = parameter.device if saved.is_on_device or shape else torch.device("cpu")
            tensor = empty_in_order(shape, None if as_bytes else node.get("axes"), dtype, device)
            if as_bytes:
                tensor.reshape(-1).view(torch.uint8).zero_()
            else:
                tensor.zero_()
        self.fill(node, tensor.unsqueeze(-1).view(torch.uint8) if as_bytes else tensor, tensor is live)
        if "sparse_axes" not in node:
            return tensor
        sparse = tensor.to_sparse(node["sparse_axes"])
        self.finish.append(lambda: sparse.copy_(tensor.to_sparse(node["sparse_axes"])))
        return sparse

    def _wrapper(self, node: Mapping[str, Any]) -> torch.Tensor:
        shape, parameter = torch.Size(node["shape"]), self._parameter(node)
        if node[TYPE] == "local":
            assert isinstance(parameter, DTensor)
            strides = torch.empty(shape, device="meta").stride()
            local = self.value(node["value"])
            return DTensor.from_local(local, **_layout(node, parameter), shape=shape, stride=strides)
        cls = _class_named(node["class"], torch.Tensor, "__tensor_unflatten__")
        parts = self.value(node["inner"]), self.value(node["context"]), shape, tuple(node["strides"])
        tensor: torch.Tensor = cls.__tensor_unflatten__(*parts)
        return tensor


def _layout(node: Mapping[str, Any], parameter: DTensor) -> dict[str, Any]:
    placements: Sequence[Any] = [_saved_placement(each) for each in node["placements"]]
    is_like_parameter = node["of"] and parameter.shape == tuple(node["shape"])
    if is_like_parameter or len(placements) != parameter.device_mesh.ndim:
        placements = parameter.placements
    return {"device_mesh": parameter.device_mesh, "placements": placements}


def _saved_placement(saved: int | str | None) -> Any:
    """The reverse of `Encoder._placement`."""
    if isinstance(saved, int):
        return Shard(saved)
    return Partial(saved) if saved else Replicate()


def _class_named(name: str, base: type, attribute: str) -> Any:
    """Among the subclasses that the program already has. A script's own module has several names."""
    qualified_name = name.partition(":")[2]
    alike = [
        cls for cls in with_subclasses(base) if hasattr(cls, attribute) and cls.__qualname__ == qualified_name
    ]
    if exact := [cls for cls in alike if _class_name(cls) == name]:
        return exact[-1]
    if len(set(alike)) == 1:
        return alike[0]
    raise MismatchError(f"the optimizer's state has a {name!r:.200}; import that class before the load")
