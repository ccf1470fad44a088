"""The public signatures and flags against the recorded list."""

import pytest

from tests.compatibility.surface import CURRENT, surface

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def today():
    for module in ("torchrec", "lightning"):
        pytest.importorskip(module)
    return surface()


def test_no_change_goes_unrecorded(today):
    recorded = CURRENT.read_text().splitlines()
    assert today == recorded, "if the change is meant, run: python -m tests.compatibility.surface"
