"""Which URLs we take."""

import re
from typing import NamedTuple

from recognition.errors import InputError


class Url(NamedTuple):
    bucket: str
    key: str  # with no slash at either end


def is_url(place: object) -> bool:
    return isinstance(place, str) and re.match(r"[a-zA-Z][\w+]+://", place) is not None


def parse_url(text: str) -> Url:
    scheme, _, rest = text.partition("://")
    bucket, _, key = rest.partition("/")
    if "@" in rest.partition("/")[0] or ":" in bucket:  # The message must not repeat a secret.
        raise InputError(
            f"A {scheme}:// URL holds a password or a port. Write s3://BUCKET/PATH, and set "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_ENDPOINT_URL in the environment."
        )
    if scheme.lower() != "s3":
        raise InputError(
            f"{scheme}://{bucket} cannot be opened, as only s3:// URLs can. If that store speaks "
            "S3, set AWS_ENDPOINT_URL to its address, and write s3://BUCKET/PATH. Otherwise copy "
            "or mount it, and give the local path."
        )
    key = key.rstrip("/")
    if not re.fullmatch(r"\w[\w.-]*", bucket) or (key and not is_plain_key(key)):
        raise InputError(f"{text} is not of the form s3://BUCKET/PATH, with no // or .. in it.")
    return Url(bucket, key)


def is_plain_key(key: str) -> bool:
    """Whether it can be a path within a folder."""
    return not {"", ".", ".."} & set(key.split("/")) and "\0" not in key
