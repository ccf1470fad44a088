"""From a dict to the job that is loaded, and the loaded values back into the dict."""

import re
from collections.abc import Mapping, MutableMapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from embzarr.checkpoint.state import StoredState
from embzarr.checkpoint.tree import Tree, open_with_hints
from embzarr.dcp.flat import (
    GROUPS,
    STATE,
    FlatDict,
    Place,
    job_of,
    looks_like_a_model,
    main_model_first,
    objects_in,
    trainable_parts,
)
from embzarr.dcp.matching import Outline, Pairs, outline_of, pair_leaves
from embzarr.dcp.replacing import where_it_is
from embzarr.dcp.saved import DcpDict, OwnDict, SavedTensor
from embzarr.errors import MismatchError
from embzarr.foreign.contents import KeyPath, dotted, nest
from embzarr.foreign.formats import dcp
from embzarr.format import dtypes
from embzarr.format.documents import MANIFEST_NAME
from embzarr.format.state import DICT
from embzarr.messages import Note
from embzarr.parallel import run_tasks
from embzarr.storage.base import Store
from embzarr.torch.live import tensors
from embzarr.torch.live.job import is_scheduler
from embzarr.torch.live.shards import is_distributed, local_shards, shape_of, torch_dtype
from embzarr.torch.live.staging import ReadRequest, Staging, run_requests
from embzarr.torch.loading import steps
from embzarr.torch.loading.matching import check_type
from embzarr.torch.loading.state import load_object
from embzarr.torch.options import PartialLoad
from embzarr.torch.ranks.collective import Collective
from embzarr.torch.report import LoadReport


def load(
    collective: Collective, state_dict: MutableMapping[str, Any], store: Store, cast: bool
) -> LoadReport:
    store, own = collective.on_rank_0(partial(_open, store), {"checkpoint_id": store.location})
    if own:
        filling, report = _load_own(collective, state_dict, store, own, cast)
    else:
        filling, report = _load_from_dcp(collective, state_dict, store, cast)
    filling.finish()
    report.loaded += filling.values
    collective.barrier()  # a failure on any rank is raised on all
    return report


def _load_own(
    collective: Collective, state_dict: Mapping[str, Any], store: Store, own: "_Own", cast: bool
) -> tuple["_Filling", LoadReport]:
    flat = FlatDict(state_dict, own.live_among(objects_in(state_dict)))
    prefixes = own.prefixes_for(flat)

    def pair(outlines: list[Outline]) -> list[Pairs]:
        return pair_leaves(outlines, OwnDict(own.tree, own.state, prefixes), own.others_saved_live(flat))

    filling = _Filling(flat, collective.gather_scatter(outline_of(flat), pair), collective.size)
    warnings = filling.take_own_values(own.state, collective)
    options = PartialLoad(weights_only=not flat.optimizers, cast=cast)
    report = steps.load(collective, job_of(flat, prefixes, filling.tensors), store, options)
    report.warnings += warnings
    report.skipped = [note for note in report.skipped if note.key not in filling.top_names | {DICT}]
    # The engine has noted the top-level keys.
    report.skipped += [_no_place_for(path) for path in filling.left_out if len(path) > 1]
    return filling, report


def _load_from_dcp(
    collective: Collective, state_dict: Mapping[str, Any], store: Store, cast: bool
) -> tuple["_Filling", LoadReport]:
    flat = FlatDict(state_dict, live={})
    folder = DcpDict(store)
    pairs = collective.gather_scatter(outline_of(flat), lambda outlines: pair_leaves(outlines, folder, []))
    filling = _Filling(flat, pairs, collective.size)
    options = PartialLoad(weights_only=True, cast=cast)
    report = _read_from_dcp(collective, folder, store, filling.tensors, options)
    report.skipped += map(_no_place_for, filling.left_out)
    return filling, report


def _no_place_for(path: KeyPath) -> Note:
    return Note(dotted(path), "the dict has no place for it")


class _Own(NamedTuple):
    """A checkpoint of embzarr's."""

    tree: Tree
    state: StoredState
    record: dict[str, Any] | None
    """None if it was not saved from a dict."""

    def live_among(self, objects: Mapping[str, Any]) -> dict[str, Any]:
        """Those that were saved as live objects. One that was saved as a state dict is loaded as one."""
        if not self.record:
            saved = self.state.manifest.names
            others = {name: each for name, each in objects.items() if name not in saved or is_scheduler(each)}
            modules = [name for name, each in others.items() if isinstance(each, nn.Module)]
            surplus = main_model_first(modules)[1:]
            return trainable_parts({name: each for name, each in others.items() if name not in surplus})
        modules = [name for name, model in self.record["models"].items() if model["is_module"]]
        names = [*modules, *self.record["optimizers"], *self.record["schedulers"]]
        return trainable_parts({name: objects[name] for name in names if name in objects})

    def prefixes_for(self, flat: FlatDict) -> dict[str, str]:
        if self.record:
            return {name: model["prefix"] for name, model in self.record["models"].items()}
        return dict.fromkeys(
            flat.modules or [n for n, each in flat.containers.items() if looks_like_a_model(each)], ""
        )

    def others_saved_live(self, flat: FlatDict) -> list[str]:
        if self.record:
            names = [*self.record["optimizers"], *self.record["schedulers"]]
        else:
            names = [
                dotted(each.path[:-1])
                for each in (flat.containers | flat.leaves).values()
                if each.path[-1:] == (STATE,)
            ]
            names = [
                name for name in names if name and name.partition(".")[0] not in self.state.manifest.names
            ]
        return [name for name in names if name not in (*flat.optimizers, *flat.schedulers)]


def _open(store: Store) -> tuple[Store, _Own | None]:
    store = where_it_is(store)
    if not store.has(MANIFEST_NAME) and any(map(store.has, dcp.FORMAT.markers)):
        return store, None
    tree = open_with_hints(store)
    stored = StoredState(tree)
    return store, _Own(tree, stored, stored.value(DICT) if DICT in stored.manifest.values else None)


class _Filling:
    """What goes into one rank's dict. Nothing there changes before `tensors` are filled."""

    def __init__(self, flat: FlatDict, pairs: Pairs, world_size: int) -> None:
        self._flat, self._world_size = flat, world_size
        self.tensors: dict[str, torch.Tensor] = {}
        """By the key that fills each."""
        self.values: dict[str, Any] = {}
        self.top_names = {str(place.path[0]) for place in flat.leaves.values()}
        self.left_out = pairs.left_out
        self._twins: list[tuple[torch.Tensor, torch.Tensor]] = []
        self._additions: dict[str, Any] = {}
        for name, saved in pairs.found.items():
            self._add(flat.leaves[name], saved)
        by_key = {str(place.key): place.value for place in flat.leaves.values() if place.is_tensor}
        for name, leaves in pairs.additions.items():
            place = flat.place(name)
            if added := self._additions_to(place, leaves, by_key):
                self._additions[name] = added

    def _add(self, place: Place, saved: Any) -> None:
        if not isinstance(saved, SavedTensor):
            self.values[place.name] = saved
        elif not place.is_tensor:
            self.values[place.name] = self._new_tensor(place.name, saved, None)
        elif (first := self.tensors.setdefault(saved.key, place.value)) is not place.value:
            self._twins.append((first, place.value))

    def _additions_to(
        self, place: Place, leaves: Mapping[KeyPath, Any], by_key: Mapping[str, Any]
    ) -> dict[KeyPath, Any]:
        is_state, added = place.path[-1] == STATE, {}
        parameters = self._parameters_of(place, by_key) if is_state else {}
        for (key, *rest), saved in leaves.items():
            is_position = is_state and str(key).isdecimal()
            key = int(key) if is_position else key  # DCP keeps it as text
            if (
                is_state
                and not is_position
                and key not in parameters
                and any("." in str(each) for each in parameters)
            ):
                continue  # the state of a parameter that the model no longer has
            name = dotted((*place.path, key, *rest))
            is_tensor = isinstance(saved, SavedTensor)
            added[key, *rest] = self._new_tensor(name, saved, parameters.get(key)) if is_tensor else saved
        return added

    def _parameters_of(self, state: Place, by_key: Mapping[str, Any]) -> Mapping[Any, Any]:
        """By the keys of an optimizer's `state`."""
        optimizer = next((each for each, place in self._flat.objects if place.path == state.path[:-1]), None)
        if isinstance(named := getattr(optimizer, "params", None), Mapping):
            return named
        groups = getattr(optimizer, "param_groups", ())
        return dict(enumerate(each for group in groups for each in group["params"])) or by_key

    def _new_tensor(self, name: str, saved: SavedTensor, parameter: Any) -> torch.Tensor:
        if isinstance(parameter, DTensor) and shape_of(parameter) == saved.shape:
            tensor = torch.zeros_like(parameter, dtype=torch_dtype(saved.dtype))
        elif saved.is_sharded and self._world_size > 1 and (parameter is None or is_distributed(parameter)):
            message = "it was saved in shards, and the dict has no tensor for them"
            raise MismatchError(f"{message}; make the state first, as get_state_dict() does", table=name)
        else:
            tensor = torch.empty(saved.shape, dtype=torch_dtype(saved.dtype), device="cpu")
        self.tensors[saved.key] = tensor
        return tensor

    def take_own_values(self, stored: StoredState, collective: Collective) -> list[Note]:
        """Those on which the ranks differed. On another world size all get the first one's."""
        if DICT not in stored.manifest.rank_values:
            return []
        then = stored.manifest.world_size
        own = stored.rank_value(DICT, collective.rank % then, tensors.on_host)["values"]
        names = [name for name in own if name in self.values]
        if then == collective.size:
            self.values |= {name: own[name] for name in names}
            return []
        text = f"the ranks saved different values, and there are now {collective.size} in place of {then}"
        # Which parameters a rank's group lists says nothing about training.
        settings = [name for name in names if not re.search(rf"{GROUPS}\.\d+\.params(\.|$)", name)]
        return [Note(name, f"{text}, so all get the first one's") for name in settings]

    def finish(self) -> None:
        flat = self._flat
        for filled, twin in self._twins:
            twin.detach().copy_(filled.detach())
        for name, value in self.values.items():
            flat.leaves[name].put(value)
        for name, added in self._additions.items():
            place = flat.place(name)
            if isinstance(place.value, MutableMapping):
                place.value.update(nest(added))
            elif place.value:
                place.value.extend(item for _, item in sorted(nest(added).items()))
            else:
                place.put(nest(added))
        for each, place in flat.objects:
            load_object(place.name, each, place.value, strict=True)
        flat.wait_for_devices()


def _read_from_dcp(
    collective: Collective,
    folder: DcpDict,
    store: Store,
    live: Mapping[str, torch.Tensor],
    options: PartialLoad,
) -> LoadReport:
    """Its CRCs cover whole pieces, so each rank checks the pieces that it has read from."""
    report, requests, pieces = LoadReport(path=store.location, loaded=list(live)), [], set()
    for name, tensor in live.items():
        source = folder.leaf(name)
        check_type(name, dtypes.logical_name(tensor.dtype, name), source.dtype, options, report)
        for shard in local_shards(tensor, name):
            requests.append(ReadRequest(source, shard))
            pieces |= {
                part.data
                for part in source.filled
                if not source.tensor_shape or part.box.overlap(shard.box).volume
            }
    run_tasks(piece.check for piece in pieces)
    collective.barrier()
    run_requests(requests, store, Staging(store.is_networked))
    return report
