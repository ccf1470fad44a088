"""A manager's rules, and from them which checkpoints may be deleted. Nothing here touches storage."""

import difflib
import itertools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from enum import Enum
from typing import Any, NamedTuple, Protocol

from embzarr.errors import UsageError
from embzarr.format.entries import OPTIMIZER_PREFIX, STATE, Entry
from embzarr.format.root import check_step
from embzarr.format.run import NAN, Best, NotFinite, Retention
from embzarr.format.state import OWN_PREFIX, RNG, SCHEDULERS
from embzarr.format.tagged import check_text
from embzarr.run.names import StepName

_NEARLY = 0.8


class Inherited(Enum):
    """Stands for a rule that was not passed."""

    INHERITED = "INHERITED"

    def __repr__(self) -> str:
        return self.value


INHERITED = Inherited.INHERITED


def passed_rules(keep_last: Any, keep_every: Any, keep_best: Any) -> dict[str, Any]:
    """By the names of `Retention`'s fields."""
    rules = {"keep_last": keep_last, "keep_every": keep_every, "keep_best": keep_best}
    return {name: _checked(name, value) for name, value in rules.items() if value is not INHERITED}


def _checked(name: str, value: Any) -> Any:
    if value is None:
        return None
    if name != "keep_best":
        return at_least_1(value, name)
    is_triple = isinstance(value, tuple | list) and len(value) == 3
    if not is_triple or not isinstance(value[0], str) or value[1] not in ("min", "max"):
        raise UsageError(f'keep_best must be like ("loss", "min", 2), not {value!r}')
    key = check_text(value[0], "the name in keep_best")
    return Best(key, value[1], at_least_1(value[2], "the count in keep_best"))


def at_least_1(value: Any, name: str) -> int:
    if not (number := check_step(value, name)):
        raise UsageError(f"{name} must be at least 1")
    return number


def slip_in(best: Best, metadata: Mapping[Any, Any]) -> str | None:
    """What the metadata has in place of the number that `keep_best` names, if that looks like a slip."""
    if best.name in metadata:
        value = metadata[best.name]
        is_fine = value is None or best.score(metadata) is not None
        return None if is_fine else f"a {type(value).__name__} there"
    for key, value in metadata.items():
        if _is_near(str(key), best.name):
            return repr(key)
        for inner in value if isinstance(value, Mapping) else ():
            if inner == best.name or _is_near(f"{key}{inner}", best.name):
                return f"{inner!r} inside {key!r}"
    return None


def _is_near(key: str, name: str) -> bool:
    """Not so `val_loss` and `train_loss`, or `ndcg@5` and `ndcg@10`."""
    ours, theirs = (re.sub(r"[\W_]", "", text.casefold()) for text in (key, name))
    if not ours or re.findall(r"\d+", key) != re.findall(r"\d+", name):
        return False
    return sorted(ours) == sorted(theirs) or bool(difflib.get_close_matches(ours, [theirs], cutoff=_NEARLY))


_FINITE = ("finite parameters", "parameters that hold no NaN", "buffers and optimizer state that hold no NaN")
_NEIGHBOURS = 4
"""How many of the checkpoints just after one are tried as its stand-in, beside the latest."""


class Known(Protocol):
    """What is known of one name in the folder. A fact may cost requests, so few are asked for."""

    @property
    def place(self) -> StepName: ...
    @property
    def is_own(self) -> bool:
        """A manager saved it under this name, for the model's run."""

    @property
    def is_whole(self) -> bool: ...
    @property
    def is_base(self) -> bool: ...
    @property
    def base(self) -> StepName | None: ...
    @property
    def is_unreadable(self) -> bool:
        """Storage has failed, so it may need any base before it."""

    @property
    def numbers(self) -> Mapping[Any, float]:
        """Those of its metadata."""

    @property
    def parts(self) -> Set[str]: ...
    @property
    def not_finite(self) -> NotFinite | None: ...


class Marks(NamedTuple):
    abandoned: Set[StepName] = frozenset()
    pinned: Set[StepName] = frozenset()
    unpinned: Set[StepName] = frozenset()


class Decision(NamedTuple):
    delete: list[StepName]
    """In order: a base comes after its deltas."""
    pins: dict[StepName, str]
    """The automatic ones, each with its reason."""


def decide(retention: Retention, checkpoints: Sequence[Known], marks: Marks) -> Decision:
    """`checkpoints` has every name in the folder, newest first."""
    ordered = sorted(checkpoints, key=lambda each: each.place in marks.abandoned)
    surplus = _surplus(retention, ordered, marks)
    bases = [each for each in surplus if each.is_base]
    pins: dict[StepName, str] = {}
    deleted: dict[StepName, Known] = {}
    for each in [*(each for each in surplus if not each.is_base), *bases]:
        if each.is_base and _is_needed(each, checkpoints, deleted.keys()):
            continue
        if each.place not in marks.unpinned and (reason := _why_irreplaceable(each, ordered, pins.keys())):
            pins[each.place] = reason
        else:
            deleted[each.place] = each
    in_order = sorted(
        deleted, key=lambda place: (deleted[place].is_base, place not in marks.abandoned, place)
    )
    return Decision(in_order, pins)


def _surplus(retention: Retention, ordered: Sequence[Known], marks: Marks) -> list[Known]:
    """Those that neither a rule nor a pin keeps, and that are not the spare."""
    keep_last, keep_every, keep_best = retention
    candidates = [
        each
        for each in ordered
        if each.place not in marks.pinned and (not keep_every or each.place.step % keep_every)
    ]
    if not keep_last or len(ordered) <= keep_last or not candidates:
        return []
    whole, damaged = _first_whole(_own(ordered), keep_last)
    kept = {each.place for each in (*whole, *damaged[: keep_last - len(whole)])}
    surplus = list(_own(each for each in candidates if each.place not in kept))
    live = [each for each in ordered if each.place not in marks.abandoned]
    if keep_best and surplus:
        kept.update(each.place for each in _best(keep_best, live))
    base = None
    if whole:
        base = whole[0].place if whole[0].is_base else whole[0].base
    if base and any(not each.base for each in surplus) and (spare := spare_for(base, live)):
        kept.add(spare.place)
    return [each for each in surplus if each.place not in kept]


def spare_for(base: StepName, live: Iterable[Known]) -> Known | None:
    """The last full checkpoint before a base, which still loads if damage takes the base and its deltas."""
    earlier = _own(each for each in live if each.place < base)
    return next((each for each in earlier if not each.base and each.is_whole), None)


def _own(checkpoints: Iterable[Known]) -> Iterator[Known]:
    return (each for each in checkpoints if each.is_own)


def _first_whole(checkpoints: Iterable[Known], count: int) -> tuple[list[Known], list[Known]]:
    """The first that are whole, and those that were passed over as damaged."""
    whole: list[Known] = []
    damaged: list[Known] = []
    for each in checkpoints:
        if each.is_whole:
            whole.append(each)
        else:
            damaged.append(each)
        if len(whole) == count:
            break
    return whole, damaged


def _best(best: Best, live: Iterable[Known]) -> list[Known]:
    scored = [(score, each) for each in _own(live) if (score := best.score(each.numbers)) is not None]
    ranking = sorted(scored, key=lambda pair: (pair[0], pair[1].place))
    return _first_whole((each for score, each in ranking if score < math.inf), best.number)[0]


def _is_needed(base: Known, checkpoints: Sequence[Known], deleted: Set[StepName]) -> bool:
    later = (each for each in reversed(checkpoints) if each.place > base.place and each.place not in deleted)
    return any(each.base == base.place or each.is_unreadable for each in later)


def _why_irreplaceable(doomed: Known, ordered: Sequence[Known], pinned: Set[StepName]) -> str | None:
    """None if a later checkpoint can stand in for it. If that one is deleted too, it has its own stand-in."""
    later = ordered[: ordered.index(doomed)]
    wanted = doomed.parts | _finite(doomed.not_finite, if_unknown=True)
    rivals = itertools.chain(
        itertools.islice((each for each in _own(later) if each.is_whole), 1),
        (each for each in later if each.place in pinned),
        _own(reversed(later[-_NEIGHBOURS:])),
    )
    lacks = None
    for rival in rivals:
        lacking = wanted - rival.parts - _finite(rival.not_finite, if_unknown=False)
        if not lacking and rival.is_whole:
            return None
        lacks = lacks or lacking
    if not lacks:
        return "no later checkpoint is whole"
    if parts := sorted(lacks - set(_FINITE)):
        return f"it is the last with {parts[0]}" + (f" and {len(parts) - 1} more parts" if parts[1:] else "")
    return f"it {'is' if doomed.not_finite else 'may be'} the last with {min(lacks, key=_FINITE.index)}"


def _finite(found: NotFinite | None, if_unknown: bool) -> set[str]:
    """An infinity may be meant, as in a mask. Then the last checkpoint with no NaN is still kept."""
    if not found:
        return set(_FINITE) if if_unknown else set()
    holds = not found.parameters, NAN not in found.parameters.values(), NAN not in found.others.values()
    return set(itertools.compress(_FINITE, holds))


def parts_of(entries: Iterable[Entry], state_names: Iterable[str]) -> frozenset[str]:
    """What a checkpoint must have to stand in for this one, in the words of a pin's reason."""
    own = {RNG: "the random generators", SCHEDULERS: "the schedulers"}
    names = (name for name in state_names if name in own or not name.startswith(OWN_PREFIX))
    parts = {own.get(name, f"the state {name!r}") for name in names}
    for entry in entries:
        if entry.section == STATE or entry.key.startswith(OPTIMIZER_PREFIX):
            continue
        parts.add(f"the entry {entry.key!r}")
        if entry.row_space.has_ids:
            parts.add(f"the ids of {entry.key!r}")
        if entry.optimizer:
            parts.add(f"the optimizer state of {entry.key!r}")
    return frozenset(parts)
