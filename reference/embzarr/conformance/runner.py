"""Run cases against several copies of an adapter at once, and report by rule, as JSON and as JUnit XML."""

import fnmatch
import queue
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Literal
from xml.etree import ElementTree

from embzarr.conformance import cases
from embzarr.conformance.adapter_process import AdapterProcess, Failure, NoReply, Timeout
from embzarr.conformance.cases.case import Case, ReaderCase, WriterCase
from embzarr.conformance.judges import IGNORABLE, judge_writer, write_and_judge
from embzarr.errors import UsageError
from embzarr.format.documents import Json
from embzarr.format.entries import TABLE_FEATURES
from embzarr.parallel import map_in_order

VERDICTS = ("passed", "failed", "skipped")


@dataclass(frozen=True)
class Result:
    case: str
    rule: str
    """The case's rule, unless a failure is known to break another."""
    verdict: Literal["passed", "failed", "skipped"]
    message: str = ""
    seconds: float = 0


@dataclass(frozen=True)
class Report:
    role: str
    features: list[str]
    results: list[Result]

    @property
    def failures(self) -> list[Result]:
        return [result for result in self.results if result.verdict == "failed"]

    @property
    def totals(self) -> dict[str, int]:
        return _count(self.results)

    @property
    def ok(self) -> bool:
        """A run that skipped everything has shown nothing."""
        return not self.failures and self.totals["passed"] > 0

    def by_rule(self) -> dict[str, dict[str, int]]:
        rules = sorted({result.rule for result in self.results})
        return {rule: _count([result for result in self.results if result.rule == rule]) for rule in rules}

    def to_json(self) -> Json:
        head = {"ok": self.ok, "role": self.role, "features": self.features, **self.totals}
        return head | {"rules": self.by_rule(), "cases": [asdict(result) for result in self.results]}

    def to_junit(self) -> bytes:
        totals = self.totals
        counts = {"tests": len(self.results), "failures": totals["failed"], "skipped": totals["skipped"]}
        attributes = {"name": f"embzarr {self.role}"} | {name: str(count) for name, count in counts.items()}
        suites = ElementTree.Element("testsuites")
        suite = ElementTree.SubElement(suites, "testsuite", attributes)
        for result in self.results:
            names = {"classname": f"{self.role}.{result.rule}", "name": result.case}
            case = ElementTree.SubElement(suite, "testcase", names, time=f"{result.seconds:.3f}")
            if result.verdict != "passed":
                # XML cannot hold control characters, and an adapter's output may.
                message = "".join(c if c.isprintable() else ascii(c)[1:-1] for c in result.message)
                tag = "failure" if result.verdict == "failed" else "skipped"
                ElementTree.SubElement(case, tag, message=message)
        document: bytes = ElementTree.tostring(suites, "utf-8", xml_declaration=True)
        return document

    def save_junit(self, path: str) -> None:
        try:
            Path(path).write_bytes(self.to_junit())
        except OSError as error:
            raise UsageError(f"cannot write {path}: {error.strerror}") from None


def _count(results: list[Result]) -> dict[str, int]:
    counts: Counter[str] = Counter(result.verdict for result in results)
    return {verdict: counts[verdict] for verdict in VERDICTS}


# An adapter that hangs on everything would otherwise take hours to fail.
_MAX_TIMEOUTS = 5
_PATIENCE_IF_LARGE = 10


@dataclass(frozen=True, kw_only=True)
class Settings:
    patterns: Sequence[str] = ()
    """Rules, or globs over the names of cases."""
    only: Collection[str] = ()
    """Run just the cases that need one of these features."""
    without: Collection[str] = ()
    validator: bool = False
    timeout: float = 30
    jobs: int = 2


def run_kit(role: str, command: Sequence[str], settings: Settings) -> Report:
    selected = _select(cases.reader_cases() if role == "reader" else cases.writer_cases(), settings)
    with tempfile.TemporaryDirectory(prefix="embzarr-conformance-") as scratch:
        run = _Run(role, command, settings, Path(scratch))
        try:
            return run.report(selected)
        finally:
            run.stop()


def _select(candidates: Sequence[Case], settings: Settings) -> list[Case]:
    def matches(case: Case, pattern: str) -> bool:
        return case.rule == pattern or fnmatch.fnmatchcase(case.name, pattern)

    names = {case.name for case in candidates}.intersection(settings.patterns)
    patterns = [pattern for pattern in settings.patterns or ["*"] if pattern not in names]
    for pattern in patterns:
        if not any(matches(case, pattern) for case in candidates):
            raise UsageError(f"no case matches {pattern!r}; give a rule, or a glob such as 'chunk-crc/*'")
    selected = [
        case
        for case in candidates
        if (case.name in names or any(matches(case, pattern) for pattern in patterns))
        and (not settings.only or case.features.intersection(settings.only))
    ]
    if not selected:
        raise UsageError(f"none of these cases needs {' or '.join(settings.only)}")
    return selected


class _Run:
    def __init__(self, role: str, command: Sequence[str], settings: Settings, scratch: Path) -> None:
        self._role, self._command, self._settings, self._scratch = role, command, settings, scratch
        self._idle: queue.SimpleQueue[AdapterProcess] = queue.SimpleQueue()
        self._running: set[AdapterProcess] = set()
        self._features: list[str] = []
        self._timeouts: list[Timeout] = []

    def report(self, selected: Sequence[Case]) -> Report:
        try:
            process, self._features = self._start()
            self._idle.put(process)
            if unknown := sorted(set(self._features) - set(cases.FEATURES)):
                raise Failure(f"hello lists {unknown}, but the features are {', '.join(cases.FEATURES)}")
        except Failure as failure:
            return Report(self._role, [], [Result("protocol/hello", "protocol", "failed", str(failure))])
        return Report(self._role, self._features, map_in_order(self._result, selected, self._settings.jobs))

    def stop(self) -> None:
        while not self._idle.empty():
            self._running.discard(process := self._idle.get())
            process.close()
        for process in list(self._running):
            self._discard(process)

    def _start(self) -> tuple[AdapterProcess, list[str]]:
        process = AdapterProcess(self._command, self._settings.timeout)
        self._running.add(process)
        try:
            return process, process.greet(self._role)
        except NoReply:
            self._discard(process)
            raise

    def _discard(self, process: AdapterProcess) -> None:
        self._running.discard(process)
        process.kill()
        process.close()

    @contextmanager
    def _process(self) -> Iterator[AdapterProcess]:
        """One process answers all the requests of a case, so that what it remembers of them shows."""
        try:
            process = self._idle.get_nowait()
        except queue.Empty:
            process, _ = self._start()
        try:
            yield process
        except NoReply:
            self._discard(process)
            raise
        finally:
            if process in self._running:
                self._idle.put(process)

    def _missing(self, case: Case) -> set[str]:
        missing = case.features - set(self._features)
        if isinstance(case, ReaderCase) and case.outcome == "valid":
            missing -= set(TABLE_FEATURES)  # the reader has to say that it lacks them
            missing -= IGNORABLE
        return missing | case.features.intersection(self._settings.without)

    def _result(self, case: Case) -> Result:
        result = partial(Result, case.name, case.rule)
        if missing := self._missing(case):
            return result("skipped", f"needs {', '.join(sorted(missing))}")
        if len(self._timeouts) >= _MAX_TIMEOUTS:
            return result("failed", f"not run, after {_MAX_TIMEOUTS} timeouts")
        started, folder = time.monotonic(), self._scratch / case.name
        folder.mkdir(parents=True)
        try:
            with self._process() as process:
                if isinstance(case, ReaderCase):
                    write_and_judge(case, folder, process.ask, self._features, self._settings.validator)
                else:
                    assert isinstance(case, WriterCase)
                    patience = _PATIENCE_IF_LARGE if case.large_shape else 1
                    judge_writer(case, folder, partial(process.ask, patience=patience))
        except Failure as failure:
            if isinstance(failure, Timeout):
                self._timeouts.append(failure)
            rule = failure.rule or case.rule
            return Result(case.name, rule, "failed", str(failure), time.monotonic() - started)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
        return result("passed", "", time.monotonic() - started)
