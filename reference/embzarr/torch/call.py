"""What every collective call of the public API begins with."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from embzarr.torch import background
from embzarr.torch.collective import Collective, collective_for
from embzarr.torch.model import process_group_of


@contextmanager
def collective_call(model: nn.Module, process_group: Any, timeout: float) -> Iterator[Collective]:
    """An error in the block, which must end with a round, is raised on every rank."""
    was_collecting = gc.isenabled()
    gc.disable()  # our many short-lived objects would set off full collections, slow on a large model
    try:
        background.wait()
        collective = collective_for(process_group or process_group_of(model), timeout)
        with collective.sharing_errors():
            background.raise_unreported_failure()
            yield collective
    finally:
        if was_collecting:
            gc.enable()
