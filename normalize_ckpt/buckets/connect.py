"""A bucket's credentials, region and endpoint. obstore reads the usual variables by itself."""

import os
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

# obstore asks again five minutes early, and botocore renews what has less than ten minutes left.
CREDENTIALS_LIFE = timedelta(minutes=9)


def connect(root: str) -> Any:
    """`root` is a bucket's URL."""
    from obstore.store import from_url

    # Plain HTTP is used only for an endpoint that says so. A large part may take minutes.
    client: dict[str, Any] = {"allow_http": True, "timeout": "10m", "read_timeout": "2m"}
    settings: dict[str, Any] = {"client_options": client}
    if root.startswith("s3:"):
        settings["disable_bulk_delete"] = True  # which not every server has
        if bundle := os.environ.get("AWS_CA_BUNDLE"):
            client["root_certificate"] = Path(bundle).read_bytes()
        if attempts := os.environ.get("AWS_MAX_ATTEMPTS"):
            settings["retry_config"] = {"max_retries": max(0, int(attempts) - 1)}
        if os.environ.get("AWS_SKIP_SIGNATURE", "").lower() not in ("1", "true"):
            settings |= _as_the_aws_command_would(root.removeprefix("s3://"))
    return from_url(root, **settings)


def _as_the_aws_command_would(bucket: str) -> dict[str, Any]:
    """obstore reads no profile, and asks the metadata service even where it is told not to."""
    from botocore.exceptions import NoCredentialsError
    from botocore.session import Session

    if not (credentials := (session := Session()).get_credentials()):
        raise NoCredentialsError

    def current() -> dict[str, Any]:
        key, secret, token = credentials.get_frozen_credentials()[:3]
        found = {"access_key_id": key, "secret_access_key": secret, "token": token}
        return found | {"expires_at": datetime.now(UTC) + CREDENTIALS_LIFE}

    variables = os.environ
    region, endpoint = variables.get("AWS_REGION"), variables.get("AWS_ENDPOINT")
    found = session.create_client("s3", region, endpoint_url=endpoint).meta
    virtual = (found.config.s3 or {}).get("addressing_style") == "virtual"
    return {
        "credential_provider": current,
        "region": found.region_name,
        "endpoint": found.endpoint_url.replace("://", f"://{bucket}." if virtual else "://"),
        "virtual_hosted_style_request": virtual,
    }
