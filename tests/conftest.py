import importlib.util
import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

from embzarr.cli import main
from tests.support import ranks

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--without-torch", action="store_true", help="run as if torch were not installed")
    parser.addoption("--long", action="store_true", help="run the random jobs with many more seeds")


class WithoutTorch:
    def find_spec(self, name, *_):
        if name in ("torch", "torchrec", "fbgemm_gpu"):
            raise ModuleNotFoundError("No module named 'torch'", name=name)


def pytest_configure(config):
    config.has_torch = not config.getoption("--without-torch") and bool(importlib.util.find_spec("torch"))
    if not config.has_torch:
        sys.meta_path.insert(0, WithoutTorch())


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    report = yield
    if report.failed and not collector.config.has_torch and "No module named 'torch'" in str(report.longrepr):
        report.outcome, report.longrepr = "skipped", (str(collector.path), 0, "needs torch")
    return report


@pytest.fixture(scope="session", autouse=True)
def _stop_ranks():
    yield
    ranks.stop_all()


@pytest.fixture(
    scope="session", params=[pytest.param(name, marks=pytest.mark.slow) for name in ("moto", "seaweedfs")]
)
def s3_server(request, tmp_path_factory):
    from tests.support import servers

    with getattr(servers, request.param)(tmp_path_factory.mktemp(request.param)) as server:
        yield server.port


@pytest.fixture
def s3(s3_server, monkeypatch):
    """A fresh prefix in a bucket, reached through a proxy that can misbehave."""
    from tests.support.servers import Bucket

    with Bucket(s3_server) as bucket:
        for name, value in bucket.environment.items():
            monkeypatch.setenv(name, value)
        yield bucket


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
