"""Random nights of a run, held to a model of the rules.

Jobs save, gain ids, diverge, are killed, roll back, restart under other settings and meet a rival. A server
follows them. A user pins and unpins, mirrors the run, and moves it by one of the rewriting commands. Any file
may be damaged. `pytest --long` runs many more seeds.
"""

import itertools
import os
import random
import shutil
import warnings
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch
from torch import nn

import embzarr
from embzarr import CheckpointError, InvalidCheckpointError, UsageError
from embzarr.stages import watching
from embzarr.torch import CheckpointManager, Follower, load
from tests.support.damage import flip_bit

pytestmark = pytest.mark.slow
ROWS = 300
DEFAULT_RULES = {"keep_last": 3, "keep_every": None, "keep_best": None}


@dataclass(eq=False)
class Saved:
    name: str
    step: int
    tick: int
    """No two saves have the same."""
    loss: float
    line: frozenset
    """Its own tick, and those of the checkpoints that it descends from."""
    weight: torch.Tensor
    ids: list
    has_average: bool
    base: "Saved | None"
    rules: dict
    is_hurt: bool = False
    """One of its own files is damaged."""

    @property
    def is_finite(self):
        return bool(self.weight.isfinite().all())

    @property
    def is_sound(self):
        return not self.is_hurt and not (self.base and self.base.is_hurt)

    def is_as_good_as(self, other):
        return self.has_average >= other.has_average and self.is_finite >= other.is_finite


def build():
    return nn.Embedding(ROWS, 8).requires_grad_(False)


def same_bits(a, b):
    return torch.equal(a.view(torch.int32), b.view(torch.int32))


class Job:
    def __init__(self, night):
        choice, self.model = night.random.choice, build()
        self.rules = {
            name: choice(values)
            for name, values in {
                "keep_last": [1, 2, 3],
                "keep_every": [None, 5],
                "keep_best": [None, ("loss", "min", 1), ("loss", "min", 2)],
            }.items()
            if night.random.random() < 0.3
        }
        self.has_average, self.incremental = night.random.random() < 0.8, night.random.random() < 0.7
        self.manager = CheckpointManager(
            night.folder,
            self.model,
            state={"average": nn.Linear(2, 2)} if self.has_average else None,
            incremental=self.incremental,
            background=night.random.random() < 0.3,
            **self.rules,
        )
        self.step, self.line, self.ids = 0, frozenset(), [f"first {row}" for row in range(ROWS // 2)]


class Night:
    def __init__(self, folder, seed):
        self.folder, self.random, self.run = folder, random.Random(seed), embzarr.Run(folder)
        self.saved, self.ticks, self.pinned, self.unpinned = [], itertools.count(1), set(), set()
        self.hidden = None
        """The checkpoint with a flipped bit, which a prune cannot see."""
        self.job, self.served, self.mirror = Job(self), build(), folder.with_name("mirror")
        self.follower = Follower(folder, self.served)

    def present(self):
        """In the order of saving."""
        return [each for each in self.saved if self.is_there(each)]

    def is_there(self, saved):
        folder = self.folder / saved.name
        is_latest_of_its_name = saved is [each for each in self.saved if each.name == saved.name][-1]
        return is_latest_of_its_name and (folder / "zarr.json").exists()

    def loads_exactly(self, saved, folder=None):
        try:
            ids = load((folder or self.folder) / saved.name, model := build()).saved_ids["weight"]
        except InvalidCheckpointError:
            return False
        assert same_bits(model.weight, saved.weight), f"{saved.name} holds other values"
        assert ids == saved.ids, f"{saved.name} holds other ids"
        return True

    def save(self, kill_after=None):
        job, tick, loss = self.job, next(self.ticks), self.random.random()
        job.step += self.random.choice([1, 1, 2])
        job.model.weight[self.random.sample(range(ROWS), self.random.choice([1, 20, 200]))] += tick
        job.ids = [*job.ids, f"new at {tick}"] if self.random.random() < 0.5 else list(job.ids)
        if self.random.random() < 0.2:
            job.ids[self.random.randrange(len(job.ids) - 1)] = self.random.choice(
                [None, f"in place at {tick}"]
            )
        before = {each: self.loads_exactly(each) for each in self.present()}
        rules = self.recorded_rules() | job.rules
        if kill_after is None:
            assert job.manager.save(job.step, {"loss": loss, "tick": tick}, ids={"weight": job.ids})
            job.manager.wait()
        elif pid := os.fork():
            os.waitpid(pid, 0)
        else:
            self.die_while_saving(kill_after, {"loss": loss, "tick": tick})
        new = self.note_commit(tick, loss, rules)
        assert new or kill_after is not None, "the checkpoint that was just saved is gone"
        self.check_deletions(before, rules)
        if kill_after is None:
            loading = [each for each, loads in before.items() if loads]
            self.check_what_is_kept([*loading, new], new, self.hidden in before)

    def recorded_rules(self):
        """Those of the latest checkpoint whose record can be read."""
        for each in reversed(self.present()):
            with suppress(InvalidCheckpointError):
                if embzarr.open(self.folder / each.name).step == each.step:
                    return each.rules
        return DEFAULT_RULES

    def note_commit(self, tick, loss, rules):
        job, known = self.job, {each.name: each for each in self.present()}
        for root in self.folder.glob("step-*/zarr.json"):
            is_new = f'"tick":{tick}}}'.encode() in b"".join(map(Path.read_bytes, root.parent.glob("run/*")))
            if is_new:
                job.line |= {tick}
                base = embzarr.open(root.parent).base
                values = job.line, job.model.weight.clone(), job.ids, job.has_average
                base = base and known[Path(base).name]
                self.saved.append(Saved(root.parent.name, job.step, tick, loss, *values, base, rules))
                return self.saved[-1]
        return None

    def die_while_saving(self, moments, metadata):
        countdown = iter(range(moments, -1, -1))

        def perhaps_die(*_):
            if not next(countdown):
                os._exit(0)

        unlink = os.unlink
        os.unlink = lambda *arguments, **options: (unlink(*arguments, **options), perhaps_die())
        try:
            with watching(perhaps_die):
                self.job.manager.save(self.job.step, metadata, ids={"weight": self.job.ids})
                self.job.manager.wait()
        finally:
            os._exit(0)

    def check_deletions(self, before, rules):
        """Something at least as good as whatever was deleted loads exactly."""
        present = self.present()
        loading = [each for each in present if self.loads_exactly(each)]
        assert all(each in loading for each in present if each.is_sound), "a base was deleted"
        for gone in (each for each in before if each not in present):
            assert gone not in self.pinned and (not rules["keep_every"] or gone.step % rules["keep_every"])
            is_released = any(each.is_as_good_as(gone) for each in self.unpinned)
            # A prune cannot know of a flipped bit until a read has met it. The spare bounds that loss.
            unnoticed = [each for each in present if self.hidden and self.hidden in (each, each.base)]
            if before[gone] and not is_released:
                assert any(each.is_as_good_as(gone) for each in loading + unnoticed), gone.name
                assert loading or (not gone.base and rules["keep_last"] == 1), gone.name

    def check_what_is_kept(self, loading, new, has_hidden_damage):
        """A checkpoint may count as whole although a file that it does not need is damaged."""
        keep_last, keep_every, keep_best = new.rules.values()
        present, live = self.present(), [each for each in loading if each.tick in new.line]
        best = sorted(live, key=lambda each: each.loss)[: keep_best[2] if keep_best else 0]
        if not has_hidden_damage:  # which may take the place of a sound checkpoint
            assert all(each in present for each in (*live[-keep_last:], *best) if each.is_sound)
            spares = [
                each for each in present if not each.base and each is not new.base and each.tick in new.line
            ]
            assert not new.base or any(map(self.loads_exactly, spares))
        listed = self.run.checkpoints
        assert {each.name for each in listed} >= {each.name for each in present}
        assert all(each.state != "unfinished" for each in listed), "a kill's leftovers are still there"
        assert {each.name for each in self.pinned} <= {each.name for each in listed if each.pinned}
        excused = {each.name for each in listed if each.pinned} | {
            each.base.name for each in present if each.base
        }
        others = [each for each in present if each.name not in excused and not each.is_hurt]
        others = [each for each in others if not keep_every or each.step % keep_every]
        assert len(others) <= keep_last + (keep_best[2] if keep_best else 0) + self.job.incremental

    def diverge(self):
        self.job.model.weight[self.random.randrange(ROWS)] = torch.nan

    def mend(self):
        self.job.model.weight.nan_to_num_()

    def kill(self):
        self.save(kill_after=self.random.randrange(40))
        self.restart()

    def restart(self):
        self.job, present = Job(self), self.present()
        loading = [each for each in present if each.tick in present[-1].line and self.loads_exactly(each)]
        try:
            report = self.job.manager.restore(fallback=True, strict=False)
        except InvalidCheckpointError:
            assert not [each for each in loading if each.is_sound]
            self.job.manager.take_over()
            self.job.line = present[-1].line if present else frozenset()
            self.pinned |= {each for each in present if self.is_listed_as_pinned(each)}
            return
        if not present:
            assert report.path is None
            return
        (taken,) = [each for each in present if each.tick == report.metadata["tick"]]
        assert all(each.tick <= taken.tick for each in loading if each.is_sound)
        self.resumed(taken)

    def is_listed_as_pinned(self, saved):
        return any(
            each.pinned and each.name == saved.name and "took" in each.pin_reason
            for each in self.run.checkpoints
        )

    def resumed(self, saved):
        assert same_bits(self.job.model.weight, saved.weight)
        assert self.job.manager.ids["weight"] == saved.ids
        self.job.step, self.job.line, self.job.ids = saved.step, saved.line, saved.ids

    def roll_back(self):
        latest = {each.step: each for each in self.present()}
        if targets := [each for each in latest.values() if each.is_sound]:
            target = self.random.choice(targets)
            self.job.manager.restore(step=target.step, strict=False)
            self.resumed(target)

    def meet_a_rival(self):
        """A job that restores nothing is refused. One that restores and saves has the first one refused."""
        if not self.present():
            return
        with pytest.raises(UsageError, match="already has"):
            Job(self).manager.save(1)
        first = self.job
        self.restart()
        self.save()
        before = self.present()
        with pytest.raises(UsageError, match="another job"):
            first.manager.save(first.step + 1)
        assert self.present() == before

    def pin(self):
        if present := [each for each in self.present() if not each.is_hurt]:
            self.run.pin((chosen := self.random.choice(present)).name)
            self.pinned.add(chosen)

    def unpin(self):
        if names := [each.name for each in self.run.checkpoints if each.pinned]:
            self.run.unpin(name := self.random.choice(names))
            self.unpinned |= {each for each in self.present() if each.name == name}
            self.pinned = {each for each in self.pinned if each.name != name}

    def follow(self):
        before, present = self.served.weight.clone(), self.present()
        try:
            report = self.follower.update()
        except CheckpointError:
            assert same_bits(self.served.weight, before)
            has_lost_a_root = any(each.is_hurt and each not in present for each in self.saved[-1:])
            assert has_lost_a_root or not all(each.is_sound and each.is_finite for each in present)
            return
        if report:
            (taken,) = [each for each in present if each.tick == report.metadata["tick"]]
            assert same_bits(self.served.weight, taken.weight) and self.follower.ids["weight"] == taken.ids
        if present and present[-1].is_sound:
            assert same_bits(self.served.weight, present[-1].weight)

    def copy_to_the_mirror(self):
        """What is sound arrives, and nothing that arrives is damaged."""
        if not (present := self.present()):
            return
        by_tick = {each.tick: each for each in self.saved}
        try:
            embzarr.copy(self.folder, self.mirror)
        except InvalidCheckpointError:
            assert any(each.is_hurt for each in self.saved)
        there = [
            by_tick[embzarr.open(root.parent).metadata["tick"]]
            for root in self.mirror.glob("step-*/zarr.json")
        ]
        assert all(self.loads_exactly(each, self.mirror) for each in there)
        assert {each for each in present if each.is_sound} <= set(there)

    def move(self):
        """The job goes on from what a command has made of its run."""
        if not (present := self.present()):
            return
        new, chosen = self.folder.with_name("new"), f"first {self.random.randrange(ROWS // 2)}"
        name, command = self.random.choice(
            [
                ("archive", lambda: embzarr.archive(self.folder, new)),
                ("erase", lambda: embzarr.erase(self.folder, new, "weight", [chosen])),
                (
                    "repair",
                    lambda: embzarr.repair(self.folder, new, copies=[*self.folder.parent.glob("mirror")]),
                ),
            ]
        )
        try:
            command()
        except InvalidCheckpointError:
            assert any(each.is_hurt for each in self.saved)
            shutil.rmtree(new, ignore_errors=True)
            return
        for folder in (self.folder, self.mirror):
            shutil.rmtree(folder, ignore_errors=True)
        new.rename(self.folder)
        assert set(present) <= set(self.present())  # a repair also takes what only the mirror has
        for each in self.present():
            each.is_hurt, self.hidden = False, None
            if name == "erase" and chosen in each.ids:
                each.weight[each.ids.index(chosen)] = 0
                each.ids = [None if id_ == chosen else id_ for id_ in each.ids]
                while each.ids[-1] is None:
                    each.ids.pop()
        assert all(map(self.loads_exactly, self.present()))
        self.restart()

    def damage(self):
        """One file at a time, of any kind."""
        present = self.present()
        if len(present) < 2 or any(each.is_hurt for each in present[-4:]) or self.hidden in present:
            return
        victim = self.random.choice(present)
        file = self.random.choice(
            sorted(each for each in (self.folder / victim.name).rglob("*") if each.is_file())
        )
        victim.is_hurt = True
        if self.random.random() < 0.5:
            file.unlink()
        else:
            flip_bit(file, self.random.randrange(file.stat().st_size))
            self.hidden = victim if file.name != "zarr.json" else self.hidden


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(300 if metafunc.config.getoption("--long") else 10))


def test_a_random_night(tmp_path, seed):
    night = Night(tmp_path / "run", seed)
    actions = [night.save] * 8 + [night.kill, night.kill, night.restart, night.roll_back, night.meet_a_rival]
    actions += [night.diverge, night.mend, night.pin, night.unpin, night.damage, night.damage]
    actions += [night.follow, night.follow, night.copy_to_the_mirror, night.move]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", embzarr.CheckpointWarning)
        for _ in range(50):
            night.random.choice(actions)()
        night.save()
