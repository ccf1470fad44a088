import gc
from contextlib import ExitStack
from functools import cache
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from embzarr.cli import main
from tests.support import ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


pytest.register_assert_rewrite("tests.devices.jobs")
pytest_plugins = ["tests.support.without_torch"]

# Workers take whole files, and these take longest, so that they must not come last.
FIRST = [
    "test_examples.py",
    "test_packaging.py",
    "test_mutation.py",
    "test_lightning.py",
    "test_whole_job.py",
]


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="run the random jobs with many more seeds")


def pytest_generate_tests(metafunc):
    if "bucket" in metafunc.fixturenames:
        marker = metafunc.definition.get_closest_marker("stores")
        names = (marker.args or ["moto", "seaweedfs", "azurite", "google"]) if marker else ["moto"]
        metafunc.parametrize(
            "bucket", [pytest.param(name, marks=pytest.mark.slow) for name in names], indirect=True
        )


def pytest_collection_modifyitems(items):
    items.sort(key=lambda item: item.path.name not in FIRST)


def pytest_collection_finish():
    gc.freeze()  # or every full collection walks all that the test files have imported


@pytest.fixture(scope="session", autouse=True)
def _stop_ranks():
    yield
    ranks.stop_all()


@pytest.fixture(scope="session")
def port_of(tmp_path_factory):
    """The port of a server, which starts when it is first asked for and then lives on."""
    from tests.support import servers

    with ExitStack() as running:
        yield cache(lambda name: servers.start(name, tmp_path_factory, running).port)


@pytest.fixture
def bucket(request, port_of, monkeypatch):
    """A fresh prefix in a bucket, reached through a proxy that can misbehave."""
    from tests.support.servers import BUCKETS

    with BUCKETS[request.param](port_of(request.param)) as fresh:
        for name, value in fresh.environment.items():
            monkeypatch.setenv(name, value)
        yield fresh


@pytest.fixture
def path(tmp_path):
    """A place for one checkpoint, in a folder of its own."""
    return tmp_path / "step-1"


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def cli(capsys):
    def run(*arguments):
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run
