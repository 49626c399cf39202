"""A folder in an S3 bucket. Endpoint and credentials are those that boto3 finds."""

import hashlib
import logging
import random
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import Any, BinaryIO, TypeVar
from urllib.parse import urlsplit

from recognition.errors import InputError, StoreUnavailable, import_extra
from recognition.storage.store import Conflict, Entry
from recognition.storage.urls import Url, is_plain_key

logger = logging.getLogger(__name__)
T = TypeVar("T")
PART_BYTES = 128 * 2**20  # A larger file is sent in parts.
_CHUNK_BYTES = 2**20  # It is still in the processor's cache when it is written.
_SILENCE_SECONDS = 15  # A connection that says nothing for this long is given up.
_FIRST_CONTACT_SECONDS = 20  # A mistyped endpoint should not take minutes to show.
_LONGEST_PAUSE_SECONDS = 10
_WARN_AFTER_SECONDS = 10
_CONFLICTS = ("PreconditionFailed", "ConditionalRequestConflict", "NoSuchKey", "NoSuchUpload")
_PASSING = ("RequestTimeout", "IncompleteBody", "BadDigest", "SlowDown", "InternalError")
_CREDENTIALS = "Check AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE"


class S3Store:
    """A request that fails is tried again for `patience` seconds."""

    def __init__(self, url: Url, patience: float = 120) -> None:
        boto3 = import_extra("boto3", "s3")
        from botocore.config import Config
        from botocore.exceptions import BotoCoreError

        self.name = f"s3://{url.bucket}/{url.key}".removesuffix("/")
        self._bucket, self._prefix = url.bucket, f"{url.key}/" if url.key else ""
        self._patience, self._has_answered = patience, False
        self._retrying: set[int] = set()  # threads
        self._warned_at = -float("inf")
        settings = Config(
            connect_timeout=_SILENCE_SECONDS,
            read_timeout=_SILENCE_SECONDS,
            max_pool_connections=32,
            retries={"total_max_attempts": 1},  # Its own would not cover a body that breaks off.
        )
        try:
            self._client = boto3.Session().client("s3", config=settings)
        except BotoCoreError as error:
            raise InputError(f"{self.name}: {error}. {_CREDENTIALS}.") from None
        except ValueError:
            raise InputError("AWS_ENDPOINT_URL is no URL. Write https://HOST:PORT.") from None
        self.host = urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]

    @property
    def is_struggling(self) -> bool:
        return bool(self._retrying)

    @property
    def identity(self) -> str:
        """Tells buckets of one name on different servers apart."""
        return f"{self._bucket}-{hashlib.sha256(self.host.encode()).hexdigest()[:8]}"

    def entries(self, folder: str = "") -> dict[str, Entry]:
        prefix = self._prefix + (f"{folder}/" if folder else "")
        found: dict[str, Entry] = {}
        following: dict[str, str] = {}
        while True:
            page = self._call("list_objects_v2", Prefix=prefix, **following)
            found |= self._entries_on(page)
            if not page.get("IsTruncated"):
                return found
            following = {"ContinuationToken": page["NextContinuationToken"]}

    def entry(self, key: str) -> Entry | None:
        # Unlike HEAD's answer, a listing's tells a missing file from a missing bucket.
        page = self._call("list_objects_v2", Prefix=self._prefix + key, MaxKeys=1)
        return self._entries_on(page).get(key)

    def read(self, key: str) -> tuple[bytes, str] | None:
        def attempt() -> tuple[bytes, str]:
            answer = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key)
            return answer["Body"].read(), answer["ETag"].strip('"')

        try:
            return self._patiently(attempt)
        except Conflict:
            return None

    def copy_range(self, key: str, entry: Entry, start: int, stop: int, file: BinaryIO) -> None:
        """To the same place in `file`. Raises Conflict if the source is no longer that `entry`."""
        # A whole file comes with its checksum, if the store has one, and boto3 checks that.
        part = {} if stop - start == entry.size else {"Range": f"bytes={start}-{stop - 1}"}

        def attempt() -> None:
            answer = self._client.get_object(Bucket=self._bucket, Key=self._prefix + key, **part)
            # The body's own `with` would give the bare stream, which checks nothing.
            with closing(answer["Body"]) as body:
                is_same = answer["ETag"].strip('"') == entry.version
                if not is_same or answer["ContentLength"] != stop - start:
                    raise Conflict(key)
                file.seek(start)
                while chunk := body.read(_CHUNK_BYTES):
                    file.write(chunk)

        self._patiently(attempt)

    def write(self, key: str, content: bytes | Path, replaces: str | None) -> str:
        condition = {"IfMatch": f'"{replaces}"'} if replaces else {"IfNoneMatch": "*"}
        key = self._prefix + key
        if isinstance(content, Path) and content.stat().st_size > PART_BYTES:
            return self._write_in_parts(key, content, condition)
        body = content.read_bytes() if isinstance(content, Path) else content
        return self._call("put_object", Key=key, Body=body, **condition)["ETag"].strip('"')

    def delete(self, keys: Sequence[str]) -> None:
        for key in keys:
            with suppress(Conflict):
                self._call("delete_object", Key=self._prefix + key)

    def _write_in_parts(self, key: str, file: Path, condition: dict[str, str]) -> str:
        upload = {
            "Key": key,
            "UploadId": self._call("create_multipart_upload", Key=key)["UploadId"],
        }
        parts: list[dict[str, Any]] = []
        try:
            with file.open("rb") as content:
                while body := content.read(PART_BYTES):
                    number = len(parts) + 1
                    sent = self._call("upload_part", PartNumber=number, Body=body, **upload)
                    parts.append({"PartNumber": number, "ETag": sent["ETag"]})
            whole = {"MultipartUpload": {"Parts": parts}, **upload, **condition}
            return self._call("complete_multipart_upload", **whole)["ETag"].strip('"')
        except Conflict:
            with suppress(Conflict):
                self._call("abort_multipart_upload", **upload)
            raise

    def _entries_on(self, page: dict[str, Any]) -> dict[str, Entry]:
        """Without the empty objects that stand for folders, or keys that would leave the folder."""
        listed = {
            item["Key"].removeprefix(self._prefix): Entry(item["Size"], item["ETag"].strip('"'))
            for item in page.get("Contents", ())
        }
        return {key: entry for key, entry in listed.items() if is_plain_key(key)}

    def _call(self, operation: str, **arguments: Any) -> dict[str, Any]:
        method = getattr(self._client, operation)
        return self._patiently(lambda: method(Bucket=self._bucket, **arguments))

    def _patiently(self, request: Callable[[], T]) -> T:
        pause, first_failure, failures = 0.05, None, 0
        try:
            while True:
                try:
                    result = request()
                except Exception as error:
                    cause = self._passing_cause(error)
                else:
                    self._has_answered = True
                    return result
                self._retrying.add(threading.get_ident())
                first_failure, failures = first_failure or time.monotonic(), failures + 1
                self._give_up_or_warn(time.monotonic() - first_failure, failures, cause)
                time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
                pause = min(2 * pause, _LONGEST_PAUSE_SECONDS, self._patience / 4)
        finally:
            self._retrying.discard(threading.get_ident())

    def _give_up_or_warn(self, waited: float, failures: int, cause: str) -> None:
        limit = (
            self._patience if self._has_answered else min(self._patience, _FIRST_CONTACT_SECONDS)
        )
        if waited > limit and failures > 5:
            raise StoreUnavailable(
                f"{self.name} has not answered for {waited:.0f} s ({cause}, at {self.host}). Check "
                "the network and AWS_ENDPOINT_URL, and run the same command again."
            )
        if waited > _WARN_AFTER_SECONDS and time.monotonic() > self._warned_at + 60:
            self._warned_at = time.monotonic()
            logger.warning(f"{self.name} fails ({cause}). It is tried for up to {limit:.0f} s.")

    def _passing_cause(self, error: Exception) -> str:
        """Raises unless another try may help. The library's own words can hold secrets."""
        from botocore import exceptions as faults
        from botocore.parsers import ResponseParserError
        from urllib3.exceptions import HTTPError

        broken = (faults.ConnectionError, faults.HTTPClientError, faults.IncompleteReadError)
        garbled = (faults.FlexibleChecksumError, ResponseParserError, HTTPError)
        if isinstance(error, (*broken, *garbled)):
            return type(error).__name__
        if isinstance(error, faults.BotoCoreError):
            raise InputError(f"{self.name}: {error}. {_CREDENTIALS}.") from None
        if not isinstance(error, faults.ClientError):
            raise error
        code = error.response.get("Error", {}).get("Code", "")
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 500)
        if code == str(status):  # The body broke off before it named the error, or is not S3's.
            return f"status {status}"
        self._has_answered = True
        if code in _CONFLICTS:
            raise Conflict(code) from None
        if code in _PASSING or status in (408, 429) or (status >= 500 and status != 501):
            return f"status {status}"
        if code == "NoSuchBucket":
            raise InputError(
                f"{self.name}: {self.host} has no bucket {self._bucket}. Create it, or check its "
                "name and AWS_ENDPOINT_URL."
            ) from None
        raise InputError(
            f"{self.name}: {self.host} refuses {error.operation_name} ({code}). {_CREDENTIALS}, "
            "and AWS_REGION. Reading needs the rights to list and get, and a run also those to put "
            "and delete."
        ) from None
