"""Google Cloud Storage through Google's client, which finds Application Default Credentials."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from types import SimpleNamespace

import requests
import urllib3
from google.api_core.exceptions import GoogleAPICallError
from google.auth import exceptions
from google.cloud import storage

from tokenloom_cli.hub.buckets import store
from tokenloom_cli.hub.buckets.store import ChangedError, Object, StoreError, TransientError

_TIMEOUT = store.CONNECT_SECONDS, store.READ_SECONDS


class Gcs:
    connections = 8  # The client keeps ten, and makes some requests of its own.

    def __init__(self, bucket: str) -> None:
        with _translated():
            try:
                self._bucket = storage.Client(project=None).bucket(bucket)
            except ValueError:
                raise StoreError("check the bucket's name, and that the credentials are for this cloud") from None
        self._compressed: set[Object] = set()

    def list(self, prefix: str) -> Iterator[Object]:
        with _translated():
            for page in self._bucket.list_blobs(prefix=prefix, delimiter="/", timeout=_TIMEOUT, retry=None).pages:
                yield from map(Object, page.prefixes)
                for blob in page:
                    found = Object(blob.name, blob.size, str(blob.generation or ""))
                    if blob.content_encoding == "gzip":
                        self._compressed.add(found)
                    yield found

    def read(self, source: Object, start: int, end: int, write: Callable[[bytes], object]) -> None:
        if source in self._compressed:
            raise store.compressed(source.key)
        blob, file = self._bucket.blob(source.key, generation=int(source.version)), SimpleNamespace(write=write)
        with _translated(source.key):
            blob.download_to_file(
                file, start=start, end=end - 1, raw_download=True, checksum=None, timeout=_TIMEOUT, retry=None
            )


@contextmanager
def _translated(key: str = "") -> Iterator[None]:
    try:
        yield
    except GoogleAPICallError as error:
        if key and error.code == 404:  # That generation is gone.
            raise ChangedError(key) from None
        raise store.refusal(int(error.code or 0), "", "storage.objects.list and storage.objects.get") from None
    except exceptions.DefaultCredentialsError:
        raise StoreError(
            "no usable Google credentials were found; set GOOGLE_APPLICATION_CREDENTIALS to a credentials file, "
            "run `gcloud auth application-default login`, or give the pod a workload identity"
        ) from None
    except (requests.RequestException, urllib3.exceptions.HTTPError, exceptions.TransportError) as error:
        raise TransientError(f"the connection to the store failed ({type(error).__name__})") from None
    except exceptions.GoogleAuthError as error:
        kind = TransientError if error.retryable else StoreError
        raise kind(f"the Google credentials were not accepted ({type(error).__name__}); renew them") from None
