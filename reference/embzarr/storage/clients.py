"""obstore's clients and their settings. A process has one for each bucket, so credentials are shared."""

import os
import re
import threading
from collections.abc import Mapping
from datetime import timedelta
from functools import lru_cache
from typing import Any

import obstore.store

from embzarr.errors import UnsupportedError, UsageError
from embzarr.messages import log
from embzarr.storage import retries
from embzarr.storage.urls import without_secrets

SILENCE = 30.0
"""The seconds without a byte from the store after which a request has timed out."""
_MOST_SILENCE = 1800.0
_SETTING = re.compile(r"(AWS|AZURE|AZURITE|GOOGLE|GCE|IDENTITY)_.*|SERVICE_ACCOUNT|.*_PROXY", re.IGNORECASE)
_ENDPOINT_SETTINGS = (
    "AWS_ENDPOINT_URL_S3",
    "AWS_ENDPOINT_URL",
    "AWS_ENDPOINT",
    "AZURE_STORAGE_ENDPOINT",
    "AZURE_ENDPOINT",
    "GOOGLE_BASE_URL",
)
_PREFIXES = {"s3": "AWS_", "gs": "GOOGLE_", "az": "AZURE_", "ab": "AZURE_"}
_HTTP_OPTIONS = (
    *("allow_http", "allow_invalid_certificates", "connect_timeout", "user_agent", "randomize_addresses"),
    *("http1_only", "http2_only", "pool_idle_timeout", "pool_max_idle_per_host"),
    *("proxy_url", "proxy_ca_certificate", "proxy_excludes"),
)
_NO_INSTANCE_ROLE = (
    ["AWS_ACCESS_KEY_ID"],
    ["AWS_WEB_IDENTITY_TOKEN_FILE", "AWS_ROLE_ARN"],
    ["AWS_CONTAINER_CREDENTIALS_RELATIVE_URI"],
    ["AWS_CONTAINER_CREDENTIALS_FULL_URI", "AWS_CONTAINER_AUTHORIZATION_TOKEN_FILE"],
)
"""With all the settings of one of these, obstore does not ask the instance for its role."""
_PLAIN_USER = re.compile(r"https?://[-\w.~%!$&'()*+,;=:@]*@[^@]*", re.ASCII | re.IGNORECASE)
_KEYS_LIVE_FOR = timedelta(minutes=9)
"""botocore hands out no keys that have less than ten minutes left."""
_lock = threading.Lock()


class Client:
    """obstore's client for one bucket, with what the process has learnt of the store."""

    def __init__(self, url: str, environment: Mapping[str, str]) -> None:
        _check_endpoints(url, environment)
        self._url = url
        self._options = _aws_options(environment) if url.startswith("s3:") else {}
        endpoints = [
            url,
            self._options.get("endpoint", ""),
            *(environment.get(name, "") for name in _ENDPOINT_SETTINGS),
        ]
        # Any option that obstore is given makes it drop those of the environment.
        names = {name: f"{_PREFIXES.get(url[:2], '')}{name.upper()}" for name in _HTTP_OPTIONS}
        self._http_options: dict[str, Any] = {
            name: environment[setting] for name, setting in names.items() if setting in environment
        }
        if any(each.strip().lower().startswith("http:") for each in endpoints):
            self._http_options["allow_http"] = True
        self.service = " ".join([url.split("/")[2], *endpoints[1:]])
        self.rejects_conditions = False
        self.silence = SILENCE
        self._store: Any = None

    @property
    def store(self) -> Any:
        with _lock:
            if self._store is None:
                self._store = self._connect()
            return self._store

    def allow_more_than(self, silence: float) -> bool:
        """For an upload that a slow link has kept from ending in that time. False if there is no more."""
        with _lock:
            if self.silence == silence < _MOST_SILENCE:
                self.silence, self._store = 2 * silence, None
            return self.silence > silence

    def _connect(self) -> Any:
        # The limit on the whole time of a request cannot be switched off.
        timeouts = {
            "timeout": timedelta(days=1),
            "read_timeout": timedelta(seconds=self.silence),
        }
        options: Any = self._http_options | timeouts
        make = obstore.store.HTTPStore.from_url if self._url.startswith("http") else obstore.store.from_url
        return make(self._url, client_options=options, retry_config=retries.at_once(), **self._options)


def client_for(url: str) -> Client:
    settings = frozenset(item for item in os.environ.items() if _SETTING.fullmatch(item[0]))
    with _lock:
        return _client(url, settings)


@lru_cache(maxsize=64)
def _client(url: str, settings: frozenset[tuple[str, str]]) -> Client:
    return Client(url, dict(settings))


def _check_endpoints(url: str, environment: Mapping[str, str]) -> None:
    """obstore would panic, or take a part of the password for the host and the rest for a path."""
    if not (service := _PREFIXES.get(url[:2])):
        return
    for name in _ENDPOINT_SETTINGS:
        if not name.startswith(service) or not (endpoint := environment.get(name)):
            continue
        is_url = re.fullmatch(r"https?://[^\s/]+\S*", endpoint, re.IGNORECASE)
        if not is_url or ("@" in endpoint and not _PLAIN_USER.fullmatch(endpoint)):
            raise UsageError(f"{name} is not a valid URL; give it as https://host:port, with no password")


def _aws_options(environment: Mapping[str, str]) -> dict[str, Any]:
    """For the settings of Amazon's own tools that obstore does not read."""
    if environment.get("AWS_SKIP_SIGNATURE", "").lower() in ("true", "1"):
        return {}
    profile = environment.get("AWS_DEFAULT_PROFILE") or environment.get("AWS_PROFILE")
    if profile and not environment.get("AWS_ACCESS_KEY_ID"):
        return _options_of_profile(profile, environment)
    if profile:
        log.warning("AWS_ACCESS_KEY_ID is set, so it is used and AWS_PROFILE=%s is not", profile)
    has_credentials = any(all(map(environment.get, names)) for names in _NO_INSTANCE_ROLE)
    if not has_credentials and environment.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true":
        raise UsageError(
            "there are no credentials, and AWS_EC2_METADATA_DISABLED rules out the machine's role; set "
            "AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, AWS_PROFILE, or AWS_SKIP_SIGNATURE=true"
        )
    return {}


def _options_of_profile(profile: str, environment: Mapping[str, str]) -> dict[str, Any]:
    try:
        import boto3
        from obstore.auth.boto3 import Boto3CredentialProvider
    except ImportError:
        raise UnsupportedError(f"AWS_PROFILE={profile} needs boto3: pip install boto3, or unset it") from None
    failure = None
    try:
        session = boto3.Session(profile_name=profile, region_name=environment.get("AWS_REGION"))
        provider = Boto3CredentialProvider(session, ttl=_KEYS_LIVE_FOR)
        provider()
        endpoint = session.client("s3").meta.endpoint_url
    except Exception as error:  # botocore's, and those of any credential process
        failure = without_secrets(str(error))
    if failure is not None:  # raised out here, as botocore's own error may quote an endpoint
        raise UsageError(f"AWS_PROFILE={profile} gives no credentials: {failure}")
    if provider.credentials.method in ("iam-role", "container-role"):
        log.warning("AWS_PROFILE=%s has no credentials of its own, so the machine's role is used", profile)
    # obstore finds Amazon's own endpoint from the region, and reads AWS_ENDPOINT, which boto3 does not.
    is_own = endpoint.endswith(".amazonaws.com") or "AWS_ENDPOINT" in environment
    return {"credential_provider": provider} | ({} if is_own else {"endpoint": endpoint})
