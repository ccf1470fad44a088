"""The pure function that decides what may be deleted."""

import random
from dataclasses import dataclass, field

import pytest

from embzarr.format.run import Best, NotFinite, Retention
from embzarr.run.names import StepName, as_ranges, within
from embzarr.run.retention import Marks, decide

FINITE = NotFinite({}, {})
INFINITE, NAN, NAN_IN_STATE = (
    NotFinite({"w": "infinity"}, {}),
    NotFinite({"w": "nan"}, {}),
    NotFinite({}, {"w": "nan"}),
)


def at(step):
    return StepName(0, step)


@dataclass
class Saved:
    step: int
    not_finite: NotFinite | None = FINITE
    parts: frozenset = frozenset()
    numbers: dict = field(default_factory=dict)
    is_own: bool = True
    is_whole: bool = True
    is_base: bool = False
    base: StepName | None = None
    is_unreadable: bool = False

    @property
    def place(self):
        return at(self.step)


def outcome(saves, keep_last=1, keep_every=None, keep_best=None, **marks):
    marks = Marks(**{name: set(map(at, steps)) for name, steps in marks.items()})
    decision = decide(Retention(keep_last, keep_every, keep_best), saves[::-1], marks)
    return [place.step for place in decision.delete], {
        place.step: why for place, why in decision.pins.items()
    }


@pytest.mark.parametrize(
    ("values", "pinned"),
    [
        ([FINITE, FINITE, NAN, NAN], {1}),
        ([FINITE, NAN, NAN, FINITE], set()),
        ([INFINITE, INFINITE, INFINITE, INFINITE], set()),
        ([INFINITE, INFINITE, NAN, NAN], {1}),
        ([FINITE, INFINITE, INFINITE, NAN], {0, 2}),
        ([FINITE, FINITE, NAN_IN_STATE, NAN_IN_STATE], {1}),
        ([None, None, NAN, NAN], {0, 1}),
        ([None, None, NAN, FINITE], set()),
    ],
)
def test_the_last_checkpoint_that_is_more_finite_than_the_later_ones_is_pinned(values, pinned):
    deleted, pins = outcome([Saved(step, each) for step, each in enumerate(values)])
    assert (set(pins), set(deleted)) == (pinned, {0, 1, 2} - pinned)


def test_an_earlier_milestone_does_not_stand_in_for_the_last_finite_checkpoint():
    saves = [Saved(10), Saved(11), Saved(12), Saved(13, NAN)]
    assert outcome(saves, keep_every=10) == ([11], {12: "it is the last with finite parameters"})
    assert outcome(saves, keep_every=10, unpinned=[12]) == ([11, 12], {})


def test_a_stand_in_has_every_part_at_once_and_loads():
    saves = [Saved(1, parts={"a", "b"}), Saved(2, parts={"a"}), Saved(3, parts={"b"})]
    assert outcome(saves, keep_last=2) == ([], {1: "it is the last with a"})
    saves = [Saved(1, parts={"a"}), Saved(2, parts={"a"}, is_whole=False), Saved(3)]
    assert outcome(saves)[0] == []


def test_a_pinned_delta_keeps_its_base_and_the_spare_is_whole():
    bases = {step: Saved(step, is_base=True, is_whole=step != 4) for step in (1, 3, 4, 5)}
    saves = sorted([*bases.values(), Saved(2, base=at(1)), Saved(6, base=at(5))], key=lambda each: each.step)
    assert outcome(saves) == ([2, 1, 4], {})
    assert outcome(saves, pinned=[2]) == ([4], {})


@pytest.mark.parametrize("seed", range(300))
def test_whatever_is_deleted_has_a_stand_in_that_is_kept(seed):
    chance, saves, base = random.Random(seed), [], None
    for step in range(chance.randrange(1, 14)):
        is_base = not base or chance.random() < 0.3
        base = at(step) if is_base else base
        saves.append(
            Saved(
                step,
                chance.choice([FINITE, FINITE, NAN]),
                frozenset(chance.sample("abc", chance.randint(2, 3))),
                {"loss": chance.random()},
                is_own=chance.random() < 0.9,
                is_whole=chance.random() < 0.8,
                is_base=is_base,
                base=None if is_base else base,
            )
        )
    abandoned, pinned = ({each.step for each in saves[:-1] if chance.random() < 0.2} for _ in range(2))
    rules = chance.randint(1, 3), chance.choice([None, 4]), chance.choice([None, Best("loss", "min", 1)])
    deleted, _ = outcome(saves, *rules, abandoned=abandoned, pinned=pinned)
    kept = [each for each in saves if each.step not in deleted]
    assert not {at(step) for step in deleted} & {each.base for each in kept}
    for gone in (saves[step] for step in deleted):
        assert gone.is_own and gone.step not in pinned and (not rules[1] or gone.step % 4)
        assert any(
            each.is_own
            and each.is_whole
            and each.parts >= gone.parts
            and each.not_finite in (FINITE, gone.not_finite)
            for each in kept
        )


def test_ranges_of_names_give_back_the_same_checkpoints():
    chance, places = random.Random(0), [StepName(attempt, step) for attempt in range(3) for step in range(9)]
    for _ in range(50):
        chosen = set(chance.sample(places, chance.randrange(len(places))))
        assert within(as_ranges(chosen, places), places) == chosen
    assert within((("step-1", "step-" + "9" * 5000), ("step-3", "step-2")), places) == set()
