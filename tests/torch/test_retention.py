"""Random nights of saves, kills, damage, rollbacks and restores, held to a model of the rules."""

import itertools
import os
import random
import warnings
from typing import NamedTuple

import pytest

import embzarr
from embzarr.stages import watching
from embzarr.torch import CheckpointManager
from tests.support.runs import counter, lose_a_file, names


class Saved(NamedTuple):
    name: str
    step: int
    tick: int
    """Its value. No two saves have the same."""
    loss: float
    line: frozenset
    """Its own tick, and those of the checkpoints that it descends from."""


class Night:
    def __init__(self, folder, seed):
        self.folder, self.random = folder, random.Random(seed)
        choice = self.random.choice
        self.keep_last, self.keep_every, self.best = choice([1, 2, 3]), choice([None, 5]), choice([0, 1, 2])
        self.saved, self.damaged, self.ticks = {}, set(), itertools.count(1)
        self.step, self.line = 0, frozenset()
        self.start()

    def start(self):
        self.model = counter()
        self.manager = CheckpointManager(
            self.folder,
            self.model,
            keep_last=self.keep_last,
            keep_every=self.keep_every,
            keep_best=("loss", "min", self.best) if self.best else None,
            background=False,
        )

    def present(self):
        """In the order of saving."""
        return [each for each in self.saved.values() if (self.folder / each.name / "zarr.json").exists()]

    def whole(self):
        return [each for each in self.present() if each.tick not in self.damaged]

    def save(self, kill_after=None):
        self.step += self.random.choice([1, 1, 2])
        tick, loss, before = next(self.ticks), self.random.random(), self.whole()
        self.model.value.fill_(tick)
        if kill_after is None:
            assert self.manager.save(self.step, {"loss": loss})
        elif pid := os.fork():
            os.waitpid(pid, 0)
        else:
            self.die_while_saving(kill_after, loss)
        roots = [root.parent for root in self.folder.glob("step-*/zarr.json")]
        new = [path.name for path in roots if embzarr.open(path).metadata["loss"] == loss]
        assert new or kill_after is not None
        for name in new:
            self.line |= {tick}
            self.saved.pop(name, None)
            self.saved[name] = Saved(name, self.step, tick, loss, self.line)
            before.append(self.saved[name])
        self.check(before, is_pruned=kill_after is None)

    def die_while_saving(self, moments, loss):
        countdown = iter(range(moments, -1, -1))

        def perhaps_die(*_):
            if not next(countdown):
                os._exit(0)

        unlink = os.unlink
        os.unlink = lambda *arguments, **options: (unlink(*arguments, **options), perhaps_die())
        try:
            with watching(perhaps_die):
                self.manager.save(self.step, {"loss": loss})
        finally:
            os._exit(0)

    def check(self, before, is_pruned):
        live = [each for each in before if each.tick in self.line]
        every = [each for each in before if self.keep_every and each.step % self.keep_every == 0]
        best = sorted(live, key=lambda each: each.loss)[: self.best]
        assert {*live[-self.keep_last :], *every, *best} <= set(self.whole())
        if not is_pruned:
            return
        assert len(self.whole()) >= min(self.keep_last, len(before))
        assert names(self.folder) == {each.name for each in self.present()}, "something is left behind"
        others = [each for each in self.present() if each not in best]
        assert (
            sum(not self.keep_every or each.step % self.keep_every > 0 for each in others) <= self.keep_last
        )

    def kill(self):
        self.save(kill_after=self.random.randrange(32))
        self.restart()

    def restart(self):
        self.start()
        line = self.present()[-1].line if self.present() else ()
        candidates = [each for each in self.whole() if each.tick in line]
        with warnings.catch_warnings(record=True) as warned:
            warnings.simplefilter("always")
            self.restore(candidates[-1] if candidates else None, fallback=True)
        assert bool(warned) == bool(candidates and candidates[-1] != self.present()[-1])

    def restore(self, expected, **options):
        report = self.manager.restore(**options)
        assert (report.step, self.model.value) == ((expected.step, expected.tick) if expected else (0, 0))
        self.step, self.line = report.step, expected.line if expected else frozenset()

    def roll_back(self):
        latest = {each.step: each for each in self.present()}
        if targets := [each for each in latest.values() if each in self.whole()]:
            target = self.random.choice(targets)
            self.restore(target, step=target.step)

    def damage(self):
        """Any but the last whole one that a restart could go back to."""
        if not self.present():
            return
        lines = (self.line, self.present()[-1].line)
        spare = [
            x
            for x in self.whole()
            if all(any(y != x and y.tick in line for y in self.whole()) for line in lines)
        ]
        if spare:
            victim = self.random.choice(spare)
            lose_a_file(self.folder / victim.name)
            self.damaged.add(victim.tick)


@pytest.mark.parametrize("seed", range(int(os.environ.get("NIGHTS", 6))))
@pytest.mark.slow
def test_a_random_night(tmp_path, seed):
    night = Night(tmp_path, seed)
    actions = [night.save] * 4 + [night.kill, night.kill, night.restart, night.roll_back, night.damage]
    for _ in range(40):
        night.random.choice(actions)()
    night.save()
