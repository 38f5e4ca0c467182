"""The S3 client's configuration, and the clean-up of abandoned multipart uploads."""

import logging
import os
from collections.abc import Collection
from contextlib import closing
from datetime import datetime, timedelta
from typing import TYPE_CHECKING, Any

from obstore.store import ObjectStore, S3Store, from_url

if TYPE_CHECKING:
    from obstore.store import ClientConfig, RetryConfig

log = logging.getLogger(__name__)

MAX_CONCURRENT_PARTS = 4
"""Of 5 MiB each. They share the uplink, and each must be acknowledged within the read timeout."""

_ENDPOINT_VARIABLES = ("AWS_ENDPOINT_URL_S3", "AWS_ENDPOINT_URL", "AWS_ENDPOINT")


def open_bucket(url: str, timeout_seconds: float) -> ObjectStore:
    """Open the bucket at `url`. A transfer fails only if it stalls for `timeout_seconds`."""
    if url.startswith("http://"):
        raise ValueError(
            "KANSMITH_STORAGE_URL must be a directory or s3://bucket/prefix. Put the address of an "
            "S3 server in AWS_ENDPOINT."
        )
    client_options: ClientConfig = {
        # `timeout` covers a whole transfer. It defaults to 30 s and cannot be turned off.
        "timeout": timedelta(days=7),
        "read_timeout": timedelta(seconds=timeout_seconds),
        "allow_http": (_get_endpoint() or "").lower().startswith("http://"),
    }
    retry_config: RetryConfig = {"max_retries": 2, "retry_timeout": timedelta(seconds=5)}
    return from_url(url, client_options=client_options, retry_config=retry_config)


def abort_multipart_uploads(
    store: S3Store, prefixes: Collection[str], idle_since: datetime
) -> None:
    """Abort the uploads under `prefixes` that have received no part after `idle_since`.

    S3 keeps and bills the parts of a killed upload indefinitely. obstore cannot list them.
    A failure is only logged, because the credentials may lack these permissions.
    """
    from botocore.exceptions import BotoCoreError, ClientError

    bucket, root = store.config["bucket"], f"{store.prefix}/" if store.prefix else ""
    key_prefixes = tuple(f"{root}{prefix}/" for prefix in prefixes)
    try:
        with closing(_create_botocore_client()) as client:
            pages = client.get_paginator("list_multipart_uploads").paginate(
                Bucket=bucket, Prefix=root
            )
            for upload in [each for page in pages for each in page.get("Uploads", ())]:
                if upload["Key"].startswith(key_prefixes) and upload["Initiated"] < idle_since:
                    ids = {"Bucket": bucket, "Key": upload["Key"], "UploadId": upload["UploadId"]}
                    part_pages = client.get_paginator("list_parts").paginate(**ids)
                    parts = (part for page in part_pages for part in page.get("Parts", ()))
                    if all(part["LastModified"] < idle_since for part in parts):
                        client.abort_multipart_upload(**ids)
    except (BotoCoreError, ClientError) as error:
        log.warning("could not abort abandoned multipart uploads", extra={"error": str(error)})


def _get_endpoint() -> str | None:
    return next(filter(None, map(os.environ.get, _ENDPOINT_VARIABLES)), None)


def _create_botocore_client() -> Any:
    """Create a client for the endpoint and region that obstore reads from the environment."""
    from botocore.config import Config
    from botocore.session import Session

    config = Config(connect_timeout=5, retries={"max_attempts": 2}, s3={"addressing_style": "path"})
    region = os.environ.get("AWS_REGION") or os.environ.get("AWS_DEFAULT_REGION") or "us-east-1"
    return Session().create_client("s3", region, endpoint_url=_get_endpoint(), config=config)
