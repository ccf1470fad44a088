"""Search the running program for classes, and for objects that no reference leads to."""

import gc
from typing import Any


def with_subclasses(*bases: type) -> list[Any]:
    """The bases and all their subclasses, nearest first."""
    classes = list(bases)
    for cls in classes:  # the list grows as it is walked
        classes += type.__subclasses__(cls)
    return classes


def instances_of(*bases: type) -> list[Any]:
    """This may include some that the program has let go of, until `gc.collect()` has run."""
    classes = set(with_subclasses(*bases))
    return [each for each in gc.get_objects() if type(each) in classes]
