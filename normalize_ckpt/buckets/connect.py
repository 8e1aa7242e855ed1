"""A bucket's credentials, region and endpoint. obstore reads the usual variables by itself."""

import os
from datetime import timedelta
from pathlib import Path
from typing import Any

AWS_FILES = {"AWS_CONFIG_FILE": "config", "AWS_SHARED_CREDENTIALS_FILE": "credentials"}
# obstore asks again five minutes early, and boto3 renews what has less than ten minutes left.
CREDENTIALS_LIFE = timedelta(minutes=9)


def connect(root: str) -> Any:
    """`root` is a bucket's URL."""
    from obstore.store import from_url

    # Plain HTTP is used only for an endpoint that says so. A large part may take minutes.
    client: dict[str, Any] = {"allow_http": True, "timeout": "10m", "read_timeout": "2m"}
    settings: dict[str, Any] = {"client_options": client}
    if root.startswith("s3:"):
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            client["root_certificate"] = Path(bundle).read_bytes()
        if attempts := os.environ.get("AWS_MAX_ATTEMPTS"):
            settings["retry_config"] = {"max_retries": max(0, int(attempts) - 1)}
        settings |= _from_profile() if _needs_boto() else {}
    return from_url(root, **settings)


def _needs_boto() -> bool:
    """obstore reads no profile, and asks the metadata service even where it is told not to."""
    variables = os.environ
    if variables.get("AWS_SKIP_SIGNATURE", "").lower() in ("1", "true"):
        return False
    files = (variables.get(key, f"~/.aws/{name}") for key, name in AWS_FILES.items())
    no_metadata = variables.get("AWS_EC2_METADATA_DISABLED", "").lower() == "true"
    return (
        "AWS_PROFILE" in variables
        or any(Path(os.path.expanduser(file)).is_file() for file in files)  # noqa: PTH111
        or (no_metadata and "AWS_ACCESS_KEY_ID" not in variables)
    )


def _from_profile() -> dict[str, Any]:
    import boto3
    from botocore.exceptions import NoCredentialsError
    from obstore.auth.boto3 import Boto3CredentialProvider

    session = boto3.Session(region_name=os.environ.get("AWS_REGION"))
    if not session.get_credentials():
        raise NoCredentialsError
    provider, found = Boto3CredentialProvider(session, ttl=CREDENTIALS_LIFE), session.client("s3")
    own_endpoint = {} if "AWS_ENDPOINT" in os.environ else {"endpoint": found.meta.endpoint_url}
    return {"credential_provider": provider, **own_endpoint}
