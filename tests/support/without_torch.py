"""A pytest plugin that hides torch, and lets a second pass run only the tests that the first could not."""

import importlib.util
import json
import re
import sys
import traceback
from pathlib import Path

import pytest

_CORE = re.compile(r"embzarr\.(?!(torch|torchrec|lightning|dcp|stack)\b)")
_ran = set()


class NeedsTorch(ModuleNotFoundError):
    """A test asked for torch, and so is skipped. If the package's core asks, the test fails."""


class WithoutTorch:
    def find_spec(self, name, *_):
        if name in ("torch", "torchrec", "fbgemm_gpu"):
            callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
            error = ModuleNotFoundError if any(map(_CORE.match, callers)) else NeedsTorch
            raise error("No module named 'torch'", name=name)


def pytest_addoption(parser):
    parser.addoption("--without-torch", action="store_true", help="run as if torch were not installed")
    parser.addoption("--write-ran", type=Path, metavar="FILE", help="list the tests that were not skipped")
    parser.addoption("--skip-ran", type=Path, metavar="FILE", help="leave out the tests in such a list")


def pytest_configure(config):
    if config.getoption("--without-torch") or not importlib.util.find_spec("torch"):
        sys.meta_path.insert(0, WithoutTorch())


def skipped_if_it_needs_torch(report, node):
    if report.failed and f"{NeedsTorch.__name__}: No module" in str(report.longrepr):
        report.outcome, report.longrepr = "skipped", (str(node.path), 0, "needs torch")
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report(collector):
    return skipped_if_it_needs_torch((yield), collector)


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    return skipped_if_it_needs_torch((yield), item)


def pytest_runtest_logreport(report):
    if report.when == "call" and not report.skipped:
        _ran.add(report.nodeid)


def pytest_sessionfinish(session):
    is_worker = hasattr(session.config, "workerinput")
    if (file := session.config.getoption("--write-ran")) and not is_worker:
        file.write_text(json.dumps(sorted(_ran)))


def pytest_collection_modifyitems(config, items):
    if file := config.getoption("--skip-ran"):
        ran = set(json.loads(file.read_text()))
        items[:] = [item for item in items if item.nodeid not in ran]
