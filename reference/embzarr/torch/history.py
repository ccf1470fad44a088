"""What each live model was last loaded from."""

import weakref
from dataclasses import dataclass, field

from torch import nn


@dataclass(eq=False)
class LastLoad:
    location: str
    save_id: str
    is_whole: bool
    """False if options chose only some of the entries."""
    continued_in: set[str] = field(default_factory=set)
    """The folders in which a manager has since committed a save of the model."""


last_loads: "weakref.WeakKeyDictionary[nn.Module, LastLoad]" = weakref.WeakKeyDictionary()
"""A load that failed after it had begun to change the model leaves none."""
