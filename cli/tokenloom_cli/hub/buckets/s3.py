"""S3 through botocore, which finds the credentials, the region and the endpoint as the AWS command line does."""

import os
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from urllib.parse import urlsplit

import botocore.session
import urllib3
from botocore import exceptions
from botocore.config import Config

from tokenloom_cli.hub.buckets import store
from tokenloom_cli.hub.buckets.store import ChangedError, Object, StoreError, TransientError

_CHUNK_BYTES = 256 * 1024


class S3:
    connections = 16

    def __init__(self, bucket: str) -> None:
        self._bucket, self._host = bucket, "the store"
        config = Config(
            connect_timeout=store.CONNECT_SECONDS,
            read_timeout=store.READ_SECONDS,
            retries={"mode": "standard", "total_max_attempts": 1},
            max_pool_connections=self.connections,
            # Some servers send the whole object's checksum with a range of it.
            response_checksum_validation="when_required",
        )
        with self._translated():
            # botocore itself reads only AWS_DEFAULT_REGION.
            region = os.environ.get("AWS_REGION") or None
            try:
                self._client = botocore.session.get_session().create_client("s3", region, config=config)
            except ValueError:
                raise StoreError("AWS_ENDPOINT_URL must be like https://HOST:PORT, and AWS_REGION a region") from None
        self._host = urlsplit(self._client.meta.endpoint_url).netloc.rpartition("@")[2]

    def list(self, prefix: str) -> Iterator[Object]:
        pages = self._client.get_paginator("list_objects_v2")
        with self._translated():
            for page in pages.paginate(Bucket=self._bucket, Prefix=prefix, Delimiter="/"):
                yield from (Object(one["Prefix"]) for one in page.get("CommonPrefixes", ()))
                yield from (Object(one["Key"], one["Size"], one.get("ETag", "")) for one in page.get("Contents", ()))

    def read(self, source: Object, start: int, end: int, write: Callable[[bytes], object]) -> None:
        with self._translated(source.key):
            reply = self._client.get_object(
                Bucket=self._bucket, Key=source.key, Range=f"bytes={start}-{end - 1}", IfMatch=source.version
            )
            with closing(reply["Body"]) as body:
                # Not every server heeds the condition, or the range.
                if reply.get("ETag", source.version).strip('"') != source.version.strip('"'):
                    raise ChangedError(source.key)
                sent = reply.get("ContentRange", f"bytes 0-{source.size - 1}/")
                if not sent.startswith(f"bytes {start}-{end - 1}/"):
                    raise StoreError(f"{self._host} does not send the range of bytes that it is asked for")
                if "gzip" in reply.get("ContentEncoding", ""):
                    raise store.compressed(source.key)
                for chunk in body.iter_chunks(_CHUNK_BYTES):
                    write(chunk)

    @contextmanager
    def _translated(self, key: str = "") -> Iterator[None]:
        try:
            yield
        except exceptions.ClientError as error:
            raise _refusal(error, key) from None
        except exceptions.BotoCoreError as error:
            raise self._failure(error) from None
        except urllib3.exceptions.HTTPError as error:  # botocore lets some through from a body, such as TLS's.
            raise TransientError(f"the connection to {self._host} failed ({type(error).__name__})") from None

    def _failure(self, error: exceptions.BotoCoreError) -> StoreError:
        kind = type(error).__name__
        match error:
            case exceptions.NoCredentialsError():
                return StoreError(
                    "no AWS credentials were found; set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, or AWS_PROFILE, "
                    "or give the pod a role"
                )
            case exceptions.PartialCredentialsError() | exceptions.ProfileNotFound() | exceptions.ConfigParseError():
                return StoreError(str(error))  # These hold only names.
            case exceptions.HTTPClientError(kwargs={"error": ValueError()}):
                return StoreError("the AWS credentials cannot be sent; look for a line break in them")
            case exceptions.SSLError() if "CERTIFICATE_VERIFY_FAILED" in str(error):
                return StoreError(f"the certificate of {self._host} is not trusted; name its CA in AWS_CA_BUNDLE")
            case exceptions.ConnectionError() | exceptions.HTTPClientError() | exceptions.IncompleteReadError():
                return TransientError(f"the connection to {self._host} failed ({kind})")
        return StoreError(f"the AWS credentials or settings cannot be used ({kind}); try them with `aws s3 ls`")


def _refusal(error: exceptions.ClientError, key: str) -> StoreError:
    status, code = error.response["ResponseMetadata"]["HTTPStatusCode"], error.response["Error"].get("Code") or ""
    if error.operation_name not in ("GetObject", "ListObjectsV2") and status < 500:
        return StoreError(f"the AWS credentials cannot be obtained: {error.operation_name} answered {code:.60}")
    if key and status in (404, 412, 416):
        return ChangedError(key)
    if code in ("AuthorizationHeaderMalformed", "PermanentRedirect", "IllegalLocationConstraintException"):
        return StoreError(f"the store answered {code}; set AWS_REGION to the bucket's region")
    if code in ("ExpiredToken", "InvalidToken"):
        return StoreError(f"the store answered {code}; renew the credentials")
    return store.refusal(status, "" if code.isdecimal() else code, "s3:ListBucket and s3:GetObject")
