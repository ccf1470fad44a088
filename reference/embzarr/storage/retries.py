"""Which failures of an object store to wait out, and for how long."""

import math
import random
import re
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import obstore.exceptions

from embzarr.messages import log
from embzarr.storage.urls import scrubbed

T = TypeVar("T")

PATIENCE = 180.0
"""Seconds."""
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
_LOG_EVERY = 20.0
_HOPELESS_FOR = 30.0
"""After one request has used up its patience, the many others of the same call do not each wait as long."""

# obstore gives a failure's cause only as text.
_STATUS = re.compile(r"non-2xx status code: (\d+)")
_TRANSPORT = re.compile(r"HTTP error|HttpError")
_PASSING_CODE = re.compile(r"(RequestTimeout|OperationAborted|ConditionalRequestConflict)<")
"""S3 asks for another try with these, although their status is 400 or 409."""
_ALREADY_EXISTS = re.compile(r"^Object at location .*? already exists: ")
"""obstore says this of every 409, whatever the store has said."""
_WRONG_SETTING = re.compile(r"dns error|kind: InvalidData|/latest/api/token|computeMetadata|/identity/oauth2")
"""No such host, a failed TLS handshake, or no keys and no machine role to take them from."""
_CAUSE = re.compile(r'message: "([^"]+)"|error: "([^"]+)"|(TimedOut|InvalidCertificate|InvalidContentType)')

_answered: set[str] = set()
"""The services that have answered this process. Their settings are right, so any failure may pass."""


def upload_retries() -> Any:
    """obstore sends the parts of an upload by itself, so it must do their waiting."""
    backoff = {
        "init_backoff": timedelta(seconds=FIRST_PAUSE),
        "max_backoff": timedelta(seconds=LONGEST_PAUSE),
        "base": 3,
    }
    return {"max_retries": 10_000, "retry_timeout": timedelta(seconds=PATIENCE), "backoff": backoff}


def translated(error: Exception) -> OSError:
    text = scrubbed(str(error))
    error.args = (text,)  # it stays in reach, as the context of what is raised in its place
    if isinstance(error, obstore.exceptions.NotFoundError | FileNotFoundError):
        return FileNotFoundError("no such bucket or object")
    message, _, details = _ALREADY_EXISTS.sub("", text).partition("\n\nDebug source")
    cause = _CAUSE.search(details)
    may_exist = isinstance(
        error, obstore.exceptions.AlreadyExistsError | obstore.exceptions.PreconditionError
    )
    kind = FileExistsError if may_exist else OSError
    return kind(message[:600] + (f" ({cause[cause.lastindex or 0]})" if cause else ""))


class Retries:
    """Waits in Python, where Ctrl-C works, and where a wrong host can be told from one that is down."""

    def __init__(self, url: str, service: str) -> None:
        self._url, self._service = url, service
        self._gave_up_at = -math.inf

    def run(self, request: Callable[[], T]) -> T:
        """The request must be safe to repeat. Raises OSError."""
        start = logged_at = time.monotonic()
        pause = FIRST_PAUSE
        while True:
            try:
                result = request()
                _answered.add(self._service)
                return result
            except (obstore.exceptions.BaseError, OSError, ValueError) as error:
                may_pass = self._may_pass(str(error))
                failure, now = translated(error), time.monotonic()
                if isinstance(failure, FileNotFoundError) or not may_pass:
                    raise failure from None
            if now - start > PATIENCE or now - self._gave_up_at < _HOPELESS_FOR:
                self._gave_up_at = now
                raise OSError(f"{failure}; gave up after retrying for {PATIENCE:g} seconds")
            if now - logged_at > (_LOG_EVERY if logged_at > start else LONGEST_PAUSE):
                logged_at = now
                log.warning("%s has failed for %.0f seconds; retrying: %s", self._url, now - start, failure)
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))  # leaves the job's generator alone
            pause = min(2 * pause, LONGEST_PAUSE)

    def _may_pass(self, failure: str) -> bool:
        if self._service not in _answered and _WRONG_SETTING.search(failure):
            return False
        if _PASSING_CODE.search(failure):
            return True
        if match := _STATUS.search(failure):
            status = int(match[1])
            return status in (408, 429) or (status >= 500 and status != 501)
        return bool(_TRANSPORT.search(failure))
