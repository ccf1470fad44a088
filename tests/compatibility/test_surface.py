"""The public signatures and flags against the recorded lists."""

import pytest

from tests.compatibility.surface import CURRENT, surface

pytestmark = pytest.mark.slow
CHANGED = {f"embzarr.torchrec.CheckpointManager takes {rule}" for rule in ("keep_last=3", "keep_every=None")}
"""CHANGELOG.md has the upgrade step of each."""


@pytest.fixture(scope="module")
def today():
    for module in ("torchrec", "lightning"):
        pytest.importorskip(module)
    return surface()


def test_no_change_goes_unrecorded(today):
    recorded = CURRENT.read_text().splitlines()
    assert today == recorded, "if the change is meant, run: python -m tests.compatibility.surface"


@pytest.mark.parametrize("release", ["0.1.0"])
def test_whatever_a_release_had_is_still_there(today, release):
    """A release's list is never rewritten."""
    released = set(CURRENT.with_name(f"surface-{release}.txt").read_text().splitlines())
    # What was required may have become optional.
    relaxed = {line.replace(" takes ", " requires ").partition("=")[0] for line in today}
    assert released - set(today) - relaxed == CHANGED
    newly_required = {line for line in today if " requires " in line} - released
    assert {line for line in newly_required if line.partition(" requires ")[0] in released} == set()
