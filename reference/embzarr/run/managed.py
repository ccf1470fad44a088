"""A run as a manager saves to it: who may save there, under which name, and what goes before and after."""

import secrets
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from datetime import datetime
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple

from embzarr.errors import CheckpointError, StorageError, UsageError
from embzarr.format.root import RunRecord
from embzarr.format.run import DamagedFile, Retention, RunId, WrittenSinceBase
from embzarr.messages import log
from embzarr.parallel import run_tasks
from embzarr.run.descent import Descent
from embzarr.run.folder import Folder, Member
from embzarr.run.names import Contents, Ranges, StepName, as_ranges, within
from embzarr.run.pruning import Pruner
from embzarr.run.retention import Decision, Marks, decide, slip_in, spare_for
from embzarr.run.survey import Survey, Surveyed
from embzarr.stages import Stage, reached

MOST_DELTAS = 50
"""For one base. It bounds how far a job falls back if that base is lost."""
NEW_BASE = "the base is damaged, so {} is a new one"
_MOST_OLD_RANGES = 256
_RECHECKS = 8
"""How many of the latest checkpoints a prune looks at again. It trusts its earlier look at the others."""
_REMEDY = "Call manager.restore() to go on from there, use another folder, or call manager.take_over()"


def _created(record: RunRecord | None) -> datetime | None:
    return record.origin.created if record and record.origin else None


class NextSave(NamedTuple):
    place: StepName
    run: RunId
    retention: Retention
    abandoned: tuple[tuple[str, str], ...]
    damaged: tuple[DamagedFile, ...]
    resumed_from: StepName | None
    base: StepName | None
    """The one to save a delta against, if that pays."""
    spent: WrittenSinceBase | None
    warnings: list[str]

    def recorded_in(self, record: RunRecord) -> RunRecord:
        return replace(
            record,
            managed_as=self.place.name,
            run_id=self.run,
            retention=self.retention,
            abandoned=self.abandoned,
            damaged=self.damaged,
            resumed_from=self.resumed_from.name if self.resumed_from else None,
        )


class ManagedRun:
    """Only one process of the job looks at the folder and changes it, but any may call `check_run`."""

    def __init__(self, folder: Folder, rules: Mapping[str, Any], incremental: bool, timeout: float) -> None:
        """`rules` are those of retention that were passed."""
        self.folder, self.incremental, self._rules = folder, incremental, rules
        self._survey = Survey(folder)
        self._pruner = Pruner(self._survey, timeout)
        self._has_scored = self._has_missed_score = self.is_taken_over = False

    def check_run(self, descent: Descent) -> None:
        """Refuse a folder whose checkpoints are not of the model's run."""
        is_from_here = self._origin(descent)
        if self.folder.location in descent.homes or (is_from_here and descent.run):
            return
        stranger = None
        for member in self.folder.committed_members(self.folder.contents().places):
            if member.record and descent.is_of_run(member.record):
                if member.is_managed:
                    return
            elif member.is_managed:
                stranger = member
                break
            elif not is_from_here and (member.record or not descent.run):
                stranger = stranger or member
        if stranger:
            why = "is of another run" if descent.run else "was not loaded from it"
            raise UsageError(
                f"{self.folder.location} already has {stranger.name}, and the model {why}. {_REMEDY}"
            )

    def pin_latest(self, descent: Descent) -> RunId | None:
        """Returns the folder's run. If the latest checkpoint is damaged, the last whole one is pinned too."""
        contents = self.folder.contents()
        record, abandoned = self.folder.latest_record(contents.places), self.folder.abandoned(contents.places)
        self._survey.begin_round(contents.places, None, record.damaged if record else ())
        for place in self.folder.committed(place for place in contents.places if place not in abandoned):
            self.folder.pin(place, "it was the latest when a job took the folder over")
            if self._survey[place].is_whole:
                break
        descent.seen[self.folder.location] = set(contents.places)
        return record.run if record else None

    def take_over(self, descent: Descent, run: RunId | None) -> None:
        """In every process, after `pin_latest` in one."""
        self.is_taken_over = True
        descent.settle_in(self.folder.location, run)
        if not self._origin(descent):
            descent.continued_in.add(self.folder.location)  # so that nothing here is abandoned

    def next_save(
        self, descent: Descent, step: int, metadata: Mapping[Any, Any], is_urgent: bool
    ) -> NextSave:
        """An urgent save is not refused over a slip in `keep_best`."""
        self.check_run(descent)
        contents = self.folder.contents()
        if other := self._other_job(descent, contents):
            raise UsageError(f"{other}. {_REMEDY}")
        places, latest = contents.places, self.folder.latest_record(contents.places)
        run = self._run_id(descent, latest)
        inherited = latest.retention if latest and latest.retention else Retention()
        retention = inherited._replace(**self._rules)
        damaged = self._with_damage(latest.damaged if latest else (), descent)
        damaged = tuple(each for each in damaged if each.checkpoint in contents.names)
        known = self._survey.begin_round(places, run, damaged)
        if not is_urgent:
            self._check_best(retention, metadata, known)
        if latest and not latest.retention and len(self._rules) < len(Retention._fields):
            self._pin_what_unknown_rules_kept(retention, known, contents)

        resumed_from, undone = self._rollback(descent, places)
        abandoned = self.folder.abandoned(places[len(undone) :]).union(undone)
        place = contents.next_place(step)
        if self.folder.location not in descent.homes and not resumed_from:
            self._pin_if_anothers(descent, contents)
        warnings = self._going_back(descent, place, contents, undone)
        base, spent = None, None
        if self.incremental:
            base, spent = self._base([each for each in known if each.place not in abandoned], place, warnings)
        ranges = self._abandoned_ranges(abandoned, places, undone, resumed_from)
        return NextSave(place, run, retention, ranges, damaged, resumed_from, base, spent, warnings)

    def _abandoned_ranges(
        self,
        abandoned: set[StepName],
        places: Sequence[StepName],
        undone: Sequence[StepName],
        origin: StepName | None,
    ) -> Ranges:
        """They go on naming what has been pruned here, since a copy of the run may still have it."""
        parent = self.folder.latest_record(places[len(undone) :])
        ranges = parent.abandoned[-_MOST_OLD_RANGES:] if parent else ()
        if origin and undone:
            ranges += ((origin._replace(step=origin.step + 1).name, undone[0].name),)
        return ranges + as_ranges(abandoned - within(ranges, places), places)

    def before_write(self, save: NextSave) -> list[str]:
        """Make room by finishing what a killed job began. Returns warnings."""
        with self._pruner.warning("could not clear what a killed job left"):
            contents = self._pruner.clear_leftovers(self.folder.contents())
            # A job may have died between a commit and its prune. As we hold a checkpoint that loads,
            # we can delete what is surplus both now and after this save.
            if save.resumed_from and (keep_last := save.retention.keep_last):
                known = self._survey.begin_round(contents.places, save.run, save.damaged)
                marks = Marks(self.folder.abandoned(contents.places), contents.pinned, contents.unpinned)
                if now := decide(save.retention, known, marks).delete:
                    fewer = save.retention._replace(keep_last=max(keep_last - 1, 1))
                    marks = marks._replace(abandoned=within(save.abandoned, contents.places))
                    later = set(decide(fewer, known, marks).delete) - {save.base, save.resumed_from}
                    self._pruner.delete(self._with_no_needed_base(now, later), contents)
        return self._pruner.take_warnings()

    def after_commit(
        self, descent: Descent, save: NextSave, record: RunRecord, parts: frozenset[str]
    ) -> list[str]:
        """Prune. Returns warnings, as the save itself has succeeded."""
        reached(Stage.PRUNING)
        store = self.folder.store.child(save.place.name)
        with suppress(CheckpointError):
            store.note_commit()
        with self._pruner.warning("could not prune old checkpoints"):
            contents = self.folder.contents()
            if other := self._other_job(descent, contents):
                raise UsageError(other)
            self._survey[save.place].learn(Member(save.place.name, store, False, record))
            contents = self._pruner.clear_leftovers(contents)
            if save.retention.keep_last:
                decision = self._decide(save, record, parts, contents)
                self._pruner.delete([place for place in decision.delete if place != save.place], contents)
        reached(Stage.PRUNED)
        return self._pruner.take_warnings()

    def _decide(
        self, save: NextSave, record: RunRecord, parts: frozenset[str], contents: Contents
    ) -> Decision:
        known = self._survey.begin_round(contents.places, save.run, record.damaged)
        abandoned = within(save.abandoned, contents.places)
        live = [place for place in contents.places if place not in abandoned]
        self._survey.trusted = set(live[_RECHECKS : save.retention.keep_last])
        self._survey[save.place].note_saved(parts)
        return decide(save.retention, known, Marks(abandoned, contents.pinned, contents.unpinned))

    def _with_no_needed_base(self, now: Sequence[StepName], later: set[StepName]) -> list[StepName]:
        needed = {self._survey[place].base for place in now if place not in later}
        return [place for place in now if place in later and place not in needed]

    def _origin(self, descent: Descent) -> StepName | None:
        """The checkpoint here that the model was loaded from."""
        return self.folder.place_at(descent.source.location) if descent.source else None

    def _other_job(self, descent: Descent, contents: Contents) -> str | None:
        """What shows that another job saves here. It takes no lock, so it works on a store too."""
        if (seen := descent.seen.get(self.folder.location)) is None:
            seen = self._there_before_load(descent, contents)
        seen = descent.seen[self.folder.location] = seen.intersection(contents.places)
        for place in (place for place in contents.places if place not in seen):
            member = self.folder.look(place.name)
            if member.is_managed and member.save_id not in descent.save_ids:
                return f"another job has saved {place.name} in {self.folder.location}"
            if member.is_committed:
                seen.add(place)
        return None

    def _there_before_load(self, descent: Descent, contents: Contents) -> set[StepName]:
        """Where no restore() has listed the folder, the newest checkpoint's time must tell if it is new."""
        newest = next(self.folder.committed_members(contents.places), None)
        if not newest or not (last := StepName.parse(newest.name)):
            return set()
        created = _created(newest.record)
        if created and descent.source and created > descent.source.loaded_at:
            return {place for place in contents.places if place < last}
        return {place for place in contents.places if place <= last}

    def _run_id(self, descent: Descent, latest: RunRecord | None) -> RunId:
        """A model whose run has no id yet takes the folder's, or draws one."""
        runs = [run for run in (descent.run, latest.run if latest else None) if run]
        named = next((run for run in runs if run.id), None)
        return named or RunId(secrets.token_hex(16), began_unnamed=bool(runs))

    def _with_damage(self, recorded: Iterable[DamagedFile], descent: Descent) -> tuple[DamagedFile, ...]:
        """With what the model's own loads and saves have found here."""
        found = ((self.folder.place_at(location), file) for location, file in descent.damaged)
        return tuple(sorted({*recorded, *(DamagedFile(place.name, file) for place, file in found if place)}))

    def _check_best(
        self, retention: Retention, metadata: Mapping[Any, Any], known: Sequence[Surveyed]
    ) -> None:
        """Not every save need have the number."""
        if not (best := retention.keep_best) or self._has_scored:
            return
        self._has_scored = best.score(metadata) is not None
        if slip := slip_in(best, metadata):
            self._has_scored = any(best.score(each.numbers) is not None for each in known)
            if not self._has_scored:
                raise UsageError(
                    f"keep_best names {best.name!r}, which no save has had as a number, and the metadata has "
                    f"{slip}. Make them agree, or pass {{{best.name!r}: None}} until there is a number"
                )
        if not self._has_scored and not self._has_missed_score:
            self._has_missed_score = True
            log.warning("this save's metadata has no number %r, so keep_best cannot keep it", best.name)

    def _pin_what_unknown_rules_kept(
        self, retention: Retention, known: Sequence[Surveyed], contents: Contents
    ) -> None:
        """Before format 1.2 a run did not record its rules. If ours would keep less, they were others."""
        decision = decide(retention, known, Marks(self.folder.abandoned(contents.places)))
        if decision.delete or decision.pins:
            reason = "its run kept it by rules that it did not record"
            places = [each.place for each in known if each.is_own and each.place not in contents.pinned]
            pins = (partial(self.folder.pin, place, reason) for place in places)
            run_tasks(pins, self.folder.store.threads_for_small_io)
            log.warning("%s was kept by other rules, so its checkpoints are pinned", self.folder.location)

    def _rollback(
        self, descent: Descent, places: Sequence[StepName]
    ) -> tuple[StepName | None, list[StepName]]:
        """The checkpoint here that the model was loaded from, and those that it has gone back on."""
        source = descent.source
        if not source or self.folder.location in descent.continued_in:
            return None, []
        if origin := self._origin(descent):
            return origin, [place for place in places if place > origin]
        if (step := source.step) is None:
            return None, []
        return None, list(takewhile(lambda place: place.step > step, places))

    def _pin_if_anothers(self, descent: Descent, contents: Contents) -> None:
        """Pin the latest checkpoint if it may be another job's, which a run's id cannot always tell.

        Jobs that start from one checkpoint share an id, and runs from before format 1.2 have none.
        """
        source, record = descent.source, self.folder.latest_record(contents.places)
        if not record or not (latest := StepName.parse(record.managed_as or "")):
            return
        if source and record.run_id:
            created = _created(record)
            is_older = created and source.created and created <= source.created
            if source.is_restored or is_older or record.step == source.step:
                return
        self.folder.pin(latest, "it was the latest when a model from elsewhere went on here")
        contents.pinned.add(latest)

    def _going_back(
        self, descent: Descent, place: StepName, contents: Contents, undone: Sequence[StepName]
    ) -> list[str]:
        """The warning for a save behind the latest. After `restore` or `take_over` the user needs none."""
        is_behind = undone or (contents.places and contents.places[0].step > place.step)
        is_restored = undone and descent.source and descent.source.is_restored and self._origin(descent)
        if is_restored or self.is_taken_over or not is_behind:
            return []
        latest = next(self.folder.committed(contents.places), None)
        if not latest or latest.step <= place.step:
            return []
        if latest in contents.pinned:
            fate = "is pinned"
        else:
            fate = "is abandoned" if latest in undone else "will be pruned before it"
        return [
            f"{place.name} is behind {latest.name}, but as the later save it now counts as the latest, "
            f"and {latest.name} {fate}"
        ]

    def _base(
        self, live: Sequence[Surveyed], place: StepName, warnings: list[str]
    ) -> tuple[StepName | None, WrittenSinceBase | None]:
        """The base of the checkpoint that the save descends from, if it is whole and there is a spare."""
        parent = next(self.folder.committed_members([each.place for each in live]), None)
        if not parent or not parent.record or not parent.is_managed or not (spent := parent.record.spent):
            return None, None
        base = StepName.parse(parent.name) if parent.record.is_base else parent.base
        if not base or spent.saves > MOST_DELTAS:
            return None, None
        with suppress(StorageError):
            if not self._survey[base].is_whole:
                warnings.append(NEW_BASE.format(place.name))
            elif self._survey[base].is_own and spare_for(base, live):
                return base, spent
        return None, None
