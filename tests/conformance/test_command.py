"""`embzarr conformance` as a user runs it."""

import json
import os
import shlex
import sys
from xml.etree import ElementTree

import pytest

from embzarr.conformance.cases import reader_cases, writer_cases
from tests.conformance.test_teeth import ADAPTER as FAULTY

REFERENCE = [sys.executable, "-m", "embzarr.conformance.reference"]
HELLO = '{"status": "ok", "features": []}'
ROLES = pytest.mark.parametrize("role", ["reader", "writer"])


def shell(reply, then="cat >/dev/null"):
    """An adapter that answers the first request."""
    return ["sh", "-c", f"read line; echo {shlex.quote(reply)}; {then}"]


def report_of(result):
    return json.loads(result.out)


def assert_passes(cli, cases, *arguments):
    result = cli("conformance", arguments[0], "--json", *arguments[1:])
    report = report_of(result)
    assert [case for case in report["cases"] if case["verdict"] != "passed"] == []
    assert (result.status, report["ok"], report["passed"]) == (0, True, len(cases))


@ROLES
def test_the_reference_passes_everything(cli, role):
    assert_passes(cli, reader_cases() if role == "reader" else writer_cases(), role, "--", *REFERENCE)


def test_the_reference_rejects_the_rest_as_a_validator(cli):
    rest = [case for case in reader_cases() if case.outcome != "valid" and not case.readers_must_reject]
    chosen = [f"--case={case.name}" for case in rest]
    assert_passes(cli, rest, "reader", "--validator", *chosen, "--", *REFERENCE, "--verify")


def test_a_lazy_reader_is_no_validator(cli):
    result = cli("conformance", "reader", "--validator", "--case", "id-map-rows", "--", *REFERENCE)
    assert result.status == 1
    assert result.out.splitlines()[1].split() == ["id-map-rows", "1", "2", "-"]
    assert "FAILED id-map-rows/row-twice [id-map-rows]\n  read: expected invalid, got ok" in result.out


@ROLES
@pytest.mark.parametrize(
    ("adapter", "reason"),
    [
        (["true"], "exited with status 0"),
        (["false"], "exited with status 1"),
        (["cat"], "not a JSON object with a status"),
        (["yes"], "not a JSON object with a status"),
        (shell('{"status": "ok"}'), "a list of features"),
        (shell('{"status": "ok", "features": ["ztsd"]}'), "hello lists ['ztsd']"),
    ],
)
def test_what_is_no_adapter_fails(cli, role, adapter, reason):
    result = cli("conformance", role, "--", *adapter)
    assert (result.status, result.err) == (1, "")
    assert reason in result.out


@ROLES
def test_an_adapter_that_exits_after_hello_passes_nothing(cli, role):
    result = cli("conformance", role, "--json", "--case", "name-*", "--", *shell(HELLO, "exit 0"))
    assert (result.status, report_of(result)["passed"]) == (1, 0)


def test_an_adapter_that_hangs_is_stopped_with_its_children_and_given_up(cli, tmp_path):
    os.mkfifo(pipe := tmp_path / "held")
    held = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    adapter = shell(HELLO, f"sleep 600 >{shlex.quote(str(pipe))} & wait")
    result = cli("conformance", "reader", "--json", "--timeout=0.5", "--jobs=1", "--", *adapter)
    messages = [case["message"] for case in report_of(result)["cases"] if case["verdict"] != "skipped"]
    assert result.status == 1
    assert all(message.endswith("within 0.5 s") for message in messages[:5])
    assert set(messages[5:]) <= {"not run, after 5 timeouts"}
    os.set_blocking(held, True)
    assert os.read(held, 1) == b""  # returns once no `sleep` holds the other end
    os.close(held)


def test_junit_has_each_verdict(cli, tmp_path):
    cases = ["--case=read-values/basic", "--case=read-values/float16", "--case=file-present/lost"]
    options = [*cases, "--without=float16", "--junit", tmp_path / "out.xml"]
    assert cli("conformance", "reader", *options, "--", *FAULTY, "errs-to-reject").status == 1
    [suite] = ElementTree.parse(tmp_path / "out.xml").getroot()
    assert [suite.get(name) for name in ("tests", "failures", "skipped")] == ["3", "1", "1"]
    assert {case.get("name"): [(note.tag, note.get("message")) for note in case] for case in suite} == {
        "read-values/basic": [],
        "read-values/float16": [("skipped", "needs float16")],
        "file-present/lost": [("failure", "read: expected invalid, got error (a bell \\x07)")],
    }


def test_only_selects_by_feature(cli):
    report = report_of(cli("conformance", "writer", "--json", "--only", "slot_rows", "--", *REFERENCE))
    assert set(report["rules"]) == {"id-map-rows", "id-map-shape", "feature-declared"}


def test_a_run_that_shows_nothing_is_unsupported(cli):
    result = cli("conformance", "reader", "--only", "blosc", "--", *shell(HELLO))
    assert result.status == 3
    assert "0 passed, 0 failed" in result.out
    result = cli("conformance", "writer", "--", *shell('{"status": "unsupported"}'))
    assert result.status == 3
    assert "not a writer" in result.err


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        (["reader"], "COMMAND"),
        (["writer", "--"], "COMMAND"),
        (["reader", "--", "./no-such-adapter"], "cannot start the adapter './no-such-adapter'"),
        (["reader", "--case", "chunk-cr", "--", "true"], "no case matches 'chunk-cr'"),
        (["reader", "--only", "gzip", "--", "true"], "invalid choice"),
        (["writer", "--only", "zstd", "--", "true"], "none of these cases needs zstd"),
        (["reader", "--jobs", "0", "--", "true"], "--jobs"),
        (["reader", "--timeout", "nan", "--", "true"], "--timeout"),
        (["reader", "--junit", "/", "--", "true"], "cannot write /"),
        (["cases", __file__], "not an empty folder"),
    ],
)
def test_wrong_usage(cli, arguments, reason):
    result = cli("conformance", *arguments)
    assert result.status == 2
    assert reason in result.err
