"""Which failures of an object store to wait out, and for how long."""

import math
import random
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, TypeVar

import obstore.exceptions

from embzarr.messages import log
from embzarr.storage.base import PassingFailure
from embzarr.storage.urls import scrubbed

T = TypeVar("T")

PATIENCE = 180.0
"""For how many seconds a failing request is repeated."""
FIRST_PAUSE, LONGEST_PAUSE = 0.1, 5.0
FOR_FIRST_CREDENTIALS = 15.0
"""The patience with a metadata server that is not there, as in a pod's first seconds, or on a laptop."""
_LOG_EVERY = 20.0
_HOPELESS_FOR = 30.0
"""After one request has used up its patience, the many others of the same call do not each wait as long."""

# obstore gives a failure's cause only as text.
_STATUS = re.compile(r"non-2xx status code: (\d+)")
_TRANSPORT = re.compile(r"HTTP error|HttpError")
_PASSING_CODE = re.compile(
    r"\b(RequestTimeout|OperationAborted|ConditionalRequestConflict|SlowDown|InternalError|ServiceUnavailable)[<)]"
)
"""S3 asks for another try with these, although their status may be 400, 409 or even 200."""
_UPLOAD_IS_GONE = re.compile(r"(NoSuchUpload|InvalidBlockList)<")
"""As when the reply to its completion was lost, and that request was repeated."""
_ALREADY_EXISTS = re.compile(r"^Object at location .*? already exists: ")
"""obstore says this of every 409, whatever the store has said."""
_WRONG_HOST = re.compile(r"dns error|kind: InvalidData")
"""No such host, or a failed TLS handshake."""
_MACHINE_ROLE = re.compile(r"/latest/(api/token|meta-data)|computeMetadata|/identity/oauth2")
_CAUSE = re.compile(r'message: "([^"]+)"|error: "([^"]+)"|(TimedOut|InvalidCertificate|InvalidContentType)')

_GAVE_UP = "gave up after retrying"

_answered: set[str] = set()
"""The services that have answered this process. Their settings are right, so any failure may pass."""


def at_once() -> Any:
    """obstore's own retries, which are kept short. Only they can repeat one part of an upload."""
    first = timedelta(seconds=FIRST_PAUSE)
    backoff = {"init_backoff": first / 2, "max_backoff": 4 * first, "base": 2}
    return {"max_retries": 2, "retry_timeout": timedelta(seconds=10), "backoff": backoff}


@contextmanager
def translating(service: str) -> Iterator[None]:
    """Turns what obstore raises into a `PassingFailure` or an OSError."""
    try:
        yield
    except (obstore.exceptions.BaseError, OSError, ValueError) as error:
        text, failure = str(error), _as_os_error(error)
        is_final = isinstance(failure, FileNotFoundError) or not _may_pass(text, service)
        if _GAVE_UP in text or (is_final and not _UPLOAD_IS_GONE.search(text)):
            raise failure from None
        has_no_role = service not in _answered and _MACHINE_ROLE.search(text) and not _STATUS.search(text)
        patience = FOR_FIRST_CREDENTIALS if has_no_role else PATIENCE
        raise PassingFailure(str(failure), patience, is_unanswered=not _STATUS.search(text)) from None
    _answered.add(service)


def _as_os_error(error: Exception) -> OSError:
    text = scrubbed(str(error))
    error.args = (text,)  # it stays in reach, as the context of what is raised in its place
    if isinstance(error, obstore.exceptions.NotFoundError | FileNotFoundError):
        return FileNotFoundError("no such bucket or object")
    message, _, details = _ALREADY_EXISTS.sub("", text).partition("\n\nDebug source")
    message = message[:600]
    if cause := _CAUSE.search(details):
        message += f" ({cause[cause.lastindex or 0]})"
    if "redirect without LOCATION" in text:
        message += "; set AWS_REGION to the bucket's region"
    conflicts = (obstore.exceptions.AlreadyExistsError, obstore.exceptions.PreconditionError, FileExistsError)
    return FileExistsError(message) if isinstance(error, conflicts) else OSError(message)


def _may_pass(failure: str, service: str) -> bool:
    if service not in _answered and _WRONG_HOST.search(failure) and not _MACHINE_ROLE.search(failure):
        return False
    if _PASSING_CODE.search(failure):
        return True
    if match := _STATUS.search(failure):
        status = int(match[1])
        return status in (408, 429) or (status >= 500 and status != 501)
    return bool(_TRANSPORT.search(failure))


def is_not_implemented(error: Exception) -> bool:
    status = _STATUS.search(str(error))
    return isinstance(error, NotImplementedError) or bool(status and status[1] == "501")


class Retries:
    """Waits in Python, where Ctrl-C works, and where a wrong host can be told from one that is down."""

    def __init__(self, url: str) -> None:
        self._url = url
        self._gave_up_at = -math.inf

    def run(self, request: Callable[[], T]) -> T:
        """Repeats it after each `PassingFailure`, and raises OSError when it gives up."""
        start = logged_at = math.inf
        pause = FIRST_PAUSE
        while True:
            try:
                return request()
            except PassingFailure as passing:
                failure, patience, now = passing.message, passing.patience, time.monotonic()
                if passing.is_overcome or start > now:  # a slow request may have been long under way
                    start = logged_at = now
            if now - start > patience or now - self._gave_up_at < _HOPELESS_FOR:
                self._gave_up_at = now
                raise OSError(f"{failure}; {_GAVE_UP} for {patience:g} seconds")
            if now - logged_at > (_LOG_EVERY if logged_at > start else LONGEST_PAUSE):
                logged_at = now
                log.warning("%s has failed for %.0f seconds; retrying: %s", self._url, now - start, failure)
            time.sleep(random.SystemRandom().uniform(pause / 2, pause))  # leaves the job's generator alone
            pause = min(2 * pause, LONGEST_PAUSE)
