"""How every collective call begins."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import nn

from embzarr.distributed import background
from embzarr.distributed.team import Team, team_for
from embzarr.torchrec import modules


@contextmanager
def collector_paused() -> Iterator[None]:
    """Our many short-lived objects would set off full collections, which take long on a large model."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def idle_team(model: nn.Module, process_group: Any, timeout: float) -> Team:
    background.wait()
    return team_for(process_group or modules.process_group_of(model), timeout)
