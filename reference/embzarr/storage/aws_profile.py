"""`AWS_PROFILE`, which obstore does not read by itself."""

import os
from datetime import timedelta
from functools import lru_cache
from typing import Any

from embzarr.errors import UnsupportedError, UsageError
from embzarr.messages import log
from embzarr.storage.urls import without_secrets

_KEYS_LIVE_FOR = timedelta(minutes=9)
"""botocore hands out no keys that have less than ten minutes left."""


def profile_options() -> dict[str, Any]:
    """The arguments that make an `S3Store` act as the chosen profile, if one is chosen."""
    return _options(frozenset(item for item in os.environ.items() if item[0].startswith("AWS_")))


@lru_cache(maxsize=1)
def _options(settings: frozenset[tuple[str, str]]) -> dict[str, Any]:
    environment = dict(settings)
    profile = environment.get("AWS_DEFAULT_PROFILE") or environment.get("AWS_PROFILE")
    if not profile or environment.get("AWS_SKIP_SIGNATURE", "").lower() == "true":
        return {}
    if environment.get("AWS_ACCESS_KEY_ID"):
        log.warning("AWS_ACCESS_KEY_ID is set, so it is used and AWS_PROFILE=%s is not", profile)
        return {}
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
