"""The steps of a collective load. Only the last touches the model."""

import pickle
from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import nn

from embzarr.checkpoint.tree import Tree
from embzarr.distributed import background
from embzarr.distributed.load import Filler, fetch_share, fill_all
from embzarr.distributed.save import check_same_arguments
from embzarr.distributed.team import Team
from embzarr.errors import CheckpointError, MismatchError, raise_first
from embzarr.format.entries import DENSE, TABLES
from embzarr.format.index import Listing, check_keys
from embzarr.format.optimizer import OptimizerRecord
from embzarr.storage import Location, open_store
from embzarr.torchrec import id_maps, matching, resumption
from embzarr.torchrec.discovery import discover
from embzarr.torchrec.fills import fills_for
from embzarr.torchrec.options import LoadOptions
from embzarr.torchrec.report import LoadReport, Note
from embzarr.torchrec.resumption import Resumption, Target


class _Description(NamedTuple):
    arguments: dict[str, Any]
    model: bytes
    """Pickled, since most ranks send the same bytes and those need merging only once."""


class _Decision(NamedTuple):
    shares: list[bytes]
    """What each rank fetched, still pickled, as no rank need unpack its own."""
    saved_keys: dict[str, str]
    """By live key."""
    resumptions: dict[str, Resumption]
    extra_state: Mapping[str, Any]
    report: LoadReport


class Load:
    """`match`, `decide` and `check_overflows` run on rank 0 alone."""

    def __init__(self, team: Team, model: nn.Module, optimizer: Any) -> None:
        self._team, self._model, self._optimizer = team, model, optimizer

    def run(self, path: Location, options: Callable[[], LoadOptions]) -> LoadReport:
        """`options` is called inside the collective, so that its errors reach every rank too."""
        team = self._team
        tree, listings = team.decide(lambda: self.describe(path, options()), self.match)
        decision = team.decide(lambda: self.fetch(tree, listings), self.decide)
        evictions = team.decide(lambda: self.prepare(decision), self.check_overflows)
        decision.report.converted += evictions
        decision.report.warnings += evictions
        team.agree(lambda: self.apply(decision))
        return decision.report

    def describe(self, path: Location, options: LoadOptions) -> _Description:
        background.raise_unreported_failure()
        self._store, self._options = open_store(path), options
        self._live = discover(self._model, self._optimizer, self._team.size, tables_only=not options.dense)
        targets = []
        groups: dict[object, list[str]] = {}
        for key, live in self._live.entries.items():
            trainer = live.trainer
            entry = replace(live.entry, optimizer=trainer.capture()[0]) if trainer else live.entry
            in_training = self._optimizer is not None or live.stacked
            modes = trainer.decay_modes if trainer else ()
            targets.append(Target(entry, live.column_bounds, modes, in_training, bool(live.serving)))
            for group in trainer.groups if trainer else ():
                groups.setdefault(group, []).append(key)
        described = targets, list(groups.values()), list(self._live.extra_state)
        arguments = {"path": self._store.location} | asdict(replace(options, tables=None, rename={}))
        arguments |= {"tables": options.tables and set(options.tables), "rename": dict(options.rename)}
        return _Description(arguments, pickle.dumps(described))

    def match(self, everyone: list[_Description]) -> tuple[Tree, list[Listing]]:
        check_same_arguments([description.arguments for description in everyone])
        self._targets: dict[str, Target] = {}
        self._groups: list[list[str]] = []
        extra_keys: dict[str, None] = {}
        for data in dict.fromkeys(description.model for description in everyone):
            targets, groups, extras = pickle.loads(data)
            self._groups += groups
            extra_keys |= dict.fromkeys(extras)
            for target in targets:
                known = self._targets.setdefault(target.entry.key, target)
                if (known.entry.shape, known.entry.dtype) != (target.entry.shape, target.entry.dtype):
                    raise MismatchError("the ranks disagree on its shape or type", table=target.entry.key)
                if not known.entry.optimizer:
                    self._targets[target.entry.key] = target

        tree = Tree(self._store)
        run, saved = tree.run(), tree.index(TABLES) + tree.index(DENSE)
        raise_first(check_keys(saved))
        self._report = LoadReport(path=self._store.location, step=run.step, metadata=run.metadata)
        self._pairs = matching.match(self._targets, saved, self._options, self._report)
        self._extra_state = matching.match_extra_state(
            list(extra_keys), run.extra_state, self._options, self._report
        )
        return tree, list(dict.fromkeys(self._pairs.values()))

    def fetch(self, tree: Tree, listings: list[Listing]) -> bytes:
        self._shares = {
            self._team.rank: fetch_share(self._team, tree, listings, not self._options.weights_only)
        }
        return pickle.dumps(self._shares[self._team.rank])

    def _unpack(self, shares: list[bytes], saved_keys: Mapping[str, str]) -> None:
        self._shares |= {
            rank: pickle.loads(data) for rank, data in enumerate(shares) if rank not in self._shares
        }
        fetched = {saved.entry.key: saved for share in self._shares.values() for saved in share}
        self._saved = {key: fetched[saved_key] for key, saved_key in saved_keys.items()}

    def decide(self, shares: list[bytes]) -> _Decision:
        self._unpack(shares, saved_keys := {key: listing.key for key, listing in self._pairs.items()})
        entries = {key: saved.entry for key, saved in self._saved.items()}
        for key, entry in entries.items():
            matching.check_encoding(self._targets[key].entry, entry, self._options, self._report)
            id_maps.check_fit(self._targets[key].entry, entry, self._report)
        plans = resumption.decide(self._targets, entries, self._groups, self._options, self._report)
        return _Decision(shares, saved_keys, plans, self._extra_state, self._report)

    def prepare(self, decision: _Decision) -> dict[tuple[str, int], int]:
        """Returns the ids that found no room, by table and shard."""
        self._unpack(decision.shares, decision.saved_keys)
        self._fills: list[Filler] = []
        overflows = {}
        for key, live in self._live.entries.items():
            if saved := self._saved.get(key):
                rerouting, saved_map = None, id_maps.id_map_of(saved.entry)
                if live.id_map and saved_map:
                    self._live.after_load.append(partial(live.id_map.resume, saved_map))
                    if id_maps.needs_rerouting(live.id_map.record, saved_map):
                        rerouting = id_maps.Rerouting(live.id_map, saved)
                        overflows[key, rerouting.shard] = rerouting.overflow
                    else:
                        id_maps.check_shard(live.id_map, saved_map, saved)
                with_state = key in decision.resumptions and decision.resumptions[key].restore
                self._fills += fills_for(live, saved, with_state, rerouting)
        return overflows

    def check_overflows(self, everyone: list[dict[tuple[str, int], int]]) -> list[Note]:
        return id_maps.check_overflows(
            {k: n for counts in everyone for k, n in counts.items()}, self._options.evict
        )

    @torch.no_grad()
    def apply(self, decision: _Decision) -> None:
        trainers = [
            (live.trainer, decision.resumptions[key], self._saved.get(key))
            for key, live in self._live.entries.items()
            if live.trainer and key in decision.resumptions
        ]
        for trainer, plan, _ in trainers:
            if plan.reset:
                trainer.reset()
        try:
            fill_all(self._fills, self._store.threads, self._store.threads_for_small_io)
        except CheckpointError as error:
            error.message += (
                "; the model is now partly overwritten, so load another checkpoint before using it"
            )
            raise
        finally:
            for hook in self._live.after_load:
                hook()
        for trainer, plan, saved in trainers:
            record = saved.entry.optimizer if saved and plan.restore else None
            trainer.adopt(record or OptimizerRecord(""), plan.step)
        for optimizer in self._optimizer if isinstance(self._optimizer, list | tuple) else [self._optimizer]:
            if trainers and hasattr(optimizer, "post_load_state_dict"):
                optimizer.post_load_state_dict()
        for trainer, plan, _ in trainers:
            trainer.set_hyperparameters(plan.hyperparameters)
        for key, module in self._live.extra_state.items():
            if key in decision.extra_state:
                module.set_extra_state(decision.extra_state[key])
        for key, live in self._live.entries.items():
            if live.serving and (lost := sum(live.serving.lost_rows)):
                text = f"{lost:,} rows are not finite or overflow the float16 scale, and will serve NaN"
                decision.report.warnings.append(Note(key, text))
