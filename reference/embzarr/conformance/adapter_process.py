"""Talk to an adapter: a subprocess that may crash, hang or print anything."""

import contextlib
import json
import os
import signal
import subprocess
import tempfile
import threading
from collections.abc import Sequence

from embzarr.errors import UnsupportedError, UsageError
from embzarr.format.documents import Json

PROTOCOL = 1
_MAX_REPLY_BYTES = 2**26
_EXIT_SECONDS = 2


class Failure(Exception):
    """The adapter failed a case. `rule` is set where it broke another rule than the case's own."""

    def __init__(self, message: str, rule: str | None = None) -> None:
        super().__init__(message)
        self.rule = rule


class NoReply(Failure):
    """The adapter did not keep to the protocol, and has been stopped."""


class Timeout(NoReply):
    pass


class AdapterProcess:
    def __init__(self, command: Sequence[str], timeout: float) -> None:
        self._timeout = timeout
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 - lives as long as the process
        try:
            # In a group of its own, so that stopping a wrapper script also stops what it started.
            self._process = subprocess.Popen(
                command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=self._log, process_group=0
            )
        except OSError as error:
            self._log.close()
            raise UsageError(f"cannot start the adapter {command[0]!r}: {error.strerror}") from None

    def greet(self, role: str) -> list[str]:
        """The optional features that the adapter implements."""
        reply = self.ask({"op": "hello", "protocol": PROTOCOL, "role": role})
        if reply["status"] == "unsupported":
            raise UnsupportedError(f"the adapter is not a {role} for version {PROTOCOL} of the protocol")
        features = reply.get("features")
        if reply["status"] != "ok" or not isinstance(features, list):
            raise NoReply(
                f"the reply to hello needs the status ok and a list of features: {str(reply)[:200]}"
            )
        return [str(feature) for feature in features]

    def ask(self, request: Json, patience: int = 1) -> Json:
        """`patience` multiplies the timeout."""
        timeout = self._timeout * patience
        lines: list[bytes] = []
        exchange = threading.Thread(target=lambda: lines.append(self._exchange(request)), daemon=True)
        exchange.start()
        exchange.join(timeout)
        if not lines:
            self.kill()
            raise Timeout(f"no reply to {request['op']} within {timeout:g} s")
        if not lines[0]:
            raise NoReply(f"no reply to {request['op']}: {self._last_words()}")
        with contextlib.suppress(ValueError, RecursionError):
            reply = json.loads(lines[0])
            if isinstance(reply, dict) and isinstance(reply.get("status"), str):
                return reply
        raise NoReply(f"the reply to {request['op']} is not a JSON object with a status: {lines[0][:120]!r}")

    def _exchange(self, request: Json) -> bytes:
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError, ValueError):  # the adapter has gone, or has been stopped
            self._process.stdin.write(json.dumps(request).encode() + b"\n")
            self._process.stdin.flush()
            return self._process.stdout.readline(_MAX_REPLY_BYTES)
        return b""

    def _last_words(self) -> str:
        try:
            end = f"the adapter exited with status {self._process.wait(_EXIT_SECONDS)}"
        except subprocess.TimeoutExpired:
            end = "the adapter closed its input or output"
        self._log.seek(max(0, self._log.seek(0, os.SEEK_END) - 600))
        log = self._log.read().decode(errors="replace").strip()
        return f"{end}; its standard error ends:\n{log}" if log else end

    def kill(self) -> None:
        if self._process.returncode is None:  # once it is reaped, its id may be another's
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)
            self._process.wait()

    def close(self) -> None:
        """End its input, and stop it if that is not enough."""
        assert self._process.stdin and self._process.stdout
        with contextlib.suppress(OSError, subprocess.TimeoutExpired):
            self._process.stdin.close()
            self._process.wait(_EXIT_SECONDS)
        self.kill()
        # Closing waits for a read in progress, which an orphan that holds the pipe could keep up for ever.
        threading.Thread(target=self._process.stdout.close, daemon=True).start()
        self._log.close()
