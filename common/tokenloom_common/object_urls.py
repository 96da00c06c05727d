"""URLs that name a model or an adapter in object storage."""

import re
from dataclasses import dataclass

from tokenloom_common.errors import FatalError

_URL = re.compile(r"([a-z][a-z0-9+]{1,15})://([^/]*)/?(.*)", re.IGNORECASE | re.DOTALL)
_BUCKET = re.compile(r"[a-z0-9][\w.-]{0,254}", re.IGNORECASE | re.ASCII)
_LONGEST_KEY = 1024  # In bytes, in both stores.


@dataclass(frozen=True)
class ObjectUrl:
    scheme: str
    bucket: str
    key: str  # Of one object, or of a folder without its last slash.

    def __str__(self) -> str:
        return f"{self.scheme}://{self.bucket}/{self.key}".removesuffix("/")


def parse(source: str) -> ObjectUrl | None:
    """None if `source` is no URL. A refusal never quotes it, because it may hold a password or a signature."""
    if re.match("(s3|gs):/(?!/)", source.strip(), re.IGNORECASE):
        raise FatalError("the URL must have two slashes before the bucket's name")
    if not (match := _URL.fullmatch(source.strip())):
        return None
    scheme, bucket, key = match[1].lower(), match[2], match[3].rstrip("/")
    if scheme not in ("s3", "gs"):
        raise FatalError(f"{scheme}:// URLs cannot be read; give a folder, a Hub id, or an s3:// or gs:// URL")
    if not _BUCKET.fullmatch(bucket) or "?" in key:
        raise FatalError(
            f"the URL must have the form {scheme}://BUCKET/PATH, with no credentials, port or query; "
            "set the credentials and the endpoint in the environment"
        )
    if not key.isprintable() or len(key.encode()) > _LONGEST_KEY:
        raise FatalError(f"the path of the {scheme}:// URL must be printable, and at most {_LONGEST_KEY:,} bytes long")
    return ObjectUrl(scheme, bucket, key)
