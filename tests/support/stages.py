"""Step in at a stage of a save, a prune or a load."""

from embzarr.stages import Stage, watching


def at(stage, action):
    """A context in which `action` runs whenever this process reaches the stage."""
    stage = Stage(stage)
    return watching(lambda reached: reached == stage and action())
