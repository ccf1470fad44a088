"""Reach object stores from a forked process, such as a DataLoader worker.

obstore's threads do not survive a fork and cannot be restarted, so its calls would hang there.
Such a process hands them to a fresh helper process, which ends when its pipe closes.
"""

import os
import pickle
import signal
import subprocess
import sys
import threading
from functools import partial
from typing import Any

from embzarr.errors import CheckpointError
from embzarr.storage.base import PassingFailure

_helper: "_Helper | None" = None


class _Helper:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._process: Any = None

    def call(self, url: str, method: str, *arguments: Any, **options: Any) -> Any:
        with self._lock:
            if not self._process:
                program = f"import sys; sys.path[:] = {sys.path!r}; import {__name__} as m; m.serve()"
                pipe = subprocess.PIPE
                self._process = subprocess.Popen([sys.executable, "-c", program], stdin=pipe, stdout=pipe)
            try:
                pickle.dump((url, method, arguments, options), self._process.stdin)
                self._process.stdin.flush()
                failure, result = pickle.load(self._process.stdout)
            except BaseException as error:
                self._process.kill()  # a later call must not take this one's reply for its own
                self._process = None
                if isinstance(error, EOFError):
                    raise OSError("the helper process ended") from None
                raise
        if failure:
            raise failure
        return result


class _Relay:
    """Stands in for a `Bucket`."""

    def __init__(self, helper: _Helper, url: str) -> None:
        self._helper, self._url = helper, url

    def __getattr__(self, method: str) -> Any:
        return partial(self._helper.call, self._url, method)


def bucket_for(url: str) -> Any:
    from embzarr.storage.bucket import Bucket

    return _Relay(_helper, url) if _helper else Bucket(url)


def serve() -> None:
    buckets: dict[str, Any] = {}
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the process that we serve
    while True:
        try:
            url, method, arguments, options = pickle.load(sys.stdin.buffer)
        except EOFError:
            return
        try:
            if url not in buckets:
                buckets[url] = bucket_for(url)
            result = getattr(buckets[url], method)(*arguments, **options)
            reply = pickle.dumps((None, result))
        except (OSError, CheckpointError, PassingFailure) as failure:
            reply = pickle.dumps((failure, None))
        sys.stdout.buffer.write(reply)
        sys.stdout.buffer.flush()


def _note_fork() -> None:
    global _helper
    _helper = _Helper() if "obstore" in sys.modules else None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_note_fork)
