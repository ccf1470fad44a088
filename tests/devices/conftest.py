import pytest

from tests.support.ranks import Ranks


def _register():
    import tests.devices.simulated  # noqa: F401


def _ranks(world):
    """Processes of their own, since a simulated device cannot be taken away again."""
    import torch

    if not hasattr(torch._C, "_acc"):
        pytest.skip("this torch cannot take a backend that is written in Python")
    with Ranks(world) as ranks:
        ranks.run(_register)
        yield ranks


@pytest.fixture(scope="session")
def one_rank():
    yield from _ranks(1)


@pytest.fixture
def two_ranks():
    yield from _ranks(2)
