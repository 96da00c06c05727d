"""One bucket on loopback, behind S3's protocol and Google's. It records what it is asked."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, quote, unquote, urlsplit

BUCKET = "models"
KEY_ID, SECRET, TOKEN = "test-key-id", "test-secret-key", "test-session-token"
PAGE = 4  # Entries in one page of a listing.


def environment(url):
    """With these, neither SDK looks for credentials or a store anywhere but at `url`."""
    host = urlsplit(url).netloc
    return {
        "AWS_ACCESS_KEY_ID": KEY_ID,
        "AWS_SECRET_ACCESS_KEY": SECRET,
        "AWS_SESSION_TOKEN": TOKEN,
        "AWS_REGION": "us-east-1",
        "AWS_ENDPOINT_URL": url,
        "AWS_ENDPOINT_URL_S3": url,
        "AWS_IGNORE_CONFIGURED_ENDPOINT_URLS": "false",
        "AWS_CONFIG_FILE": "/dev/null",
        "AWS_SHARED_CREDENTIALS_FILE": "/dev/null",
        "AWS_EC2_METADATA_DISABLED": "true",
        "STORAGE_EMULATOR_HOST": url,  # Google's client then uses anonymous credentials, and looks for no others.
        "NO_GCE_CHECK": "true",
        "GCE_METADATA_HOST": host,
        "GCE_METADATA_IP": host,
        "no_proxy": "*",
    }


class FakeStore(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {}
        self.reads = []  # Each one's key, start and end.
        self.before_read = lambda key, start: None
        self.send_body = lambda key, start, body, write: write(body)
        self.refusal = lambda: None  # Or a status and S3's code for it.
        self.heeds_ranges = self.heeds_conditions = True
        self.gzipped = set()
        self.url = f"http://127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def upload(self, folder, prefix):
        files = (path for path in folder.rglob("*") if path.is_file())
        self.objects |= {f"{prefix}/{path.relative_to(folder)}": path.read_bytes() for path in files}

    def under(self, prefix):
        found = (key for key in self.objects if key.startswith(f"{prefix}/"))
        return {key.removeprefix(f"{prefix}/"): self.objects[key] for key in found}

    def version(self, key):
        return str(int.from_bytes(hashlib.sha256(self.objects[key]).digest()[:7]))

    def handle_error(self, *_):
        """Tests kill clients on purpose."""


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        url = urlsplit(self.path)
        query, google = dict(parse_qsl(url.query)), re.fullmatch(r".*/storage/v1/b/([^/]+)(/o)?/?(.*)", url.path)
        bucket, key = (google[1], google[3]) if google else url.path[1:].partition("/")[::2]
        if google and not google[2]:  # The client asks about the bucket for its traces.
            self._reply(200, b"{}")
        elif refusal := self.server.refusal() or (bucket != BUCKET and (404, "NoSuchBucket")):
            self._refuse(*refusal)
        elif key:
            self._send_object(unquote(key), query.get("generation"))
        else:
            page = int(query.get("pageToken") or query.get("continuation-token") or 0)
            (self._list_as_google if google else self._list_as_s3)(*self._page(query.get("prefix", ""), page))

    def _page(self, prefix, start):
        keys = (key for key in self.server.objects if key.startswith(prefix))
        entries = sorted({prefix + re.match(r"[^/]*/?", key[len(prefix) :])[0] for key in keys})
        page = entries[start : start + PAGE]
        folders = [key for key in page if key.endswith("/") and key != prefix]
        return [key for key in page if key not in folders], folders, start + PAGE if entries[start + PAGE :] else None

    def _list_as_google(self, keys, folders, rest):
        store = self.server
        items = [
            {"name": key, "size": str(len(store.objects[key])), "generation": store.version(key)}
            | ({"contentEncoding": "gzip"} if key in store.gzipped else {})
            for key in keys
        ]
        more = {"nextPageToken": str(rest)} if rest else {}
        self._reply(200, json.dumps({"items": items, "prefixes": folders} | more).encode())

    def _list_as_s3(self, keys, folders, rest):
        store = self.server
        parts = [f"<EncodingType>url</EncodingType><IsTruncated>{'true' if rest else 'false'}</IsTruncated>"]
        parts += [f"<NextContinuationToken>{rest}</NextContinuationToken>"] if rest else []
        parts += [f"<CommonPrefixes><Prefix>{quote(key)}</Prefix></CommonPrefixes>" for key in folders]
        for key in keys:
            facts = f'<Size>{len(store.objects[key])}</Size><ETag>"{store.version(key)}"</ETag>'
            parts.append(f"<Contents><Key>{quote(key)}</Key>{facts}</Contents>")
        self._reply(200, f"<ListBucketResult>{''.join(parts)}</ListBucketResult>".encode())

    def _send_object(self, key, generation):
        store = self.server
        start, last = map(int, re.findall(r"\d+", self.headers["Range"]))
        store.reads.append((key, start, last + 1))
        store.before_read(key, start)
        if key not in store.objects or generation not in (None, store.version(key)):
            return self._refuse(404, "NoSuchKey")
        content, headers = store.objects[key], {"ETag": f'"{store.version(key)}"'}
        if store.heeds_conditions and self.headers["If-Match"] not in (None, headers["ETag"]):
            return self._refuse(412, "PreconditionFailed")
        if key in store.gzipped:
            headers["Content-Encoding"] = "gzip"
        if store.heeds_ranges:
            headers["Content-Range"] = f"bytes {start}-{last}/{len(content)}"
            content = content[start : last + 1]
        self._start(206 if store.heeds_ranges else 200, len(content), headers)
        return store.send_body(key, start, content, self.wfile.write)

    def _refuse(self, status, code):
        """As S3 does for a wrong signature, it quotes the request."""
        self._reply(status, f"<Error><Code>{code}</Code><Message>{self.headers}</Message></Error>".encode())

    def _reply(self, status, body):
        self._start(status, len(body), {})
        self.wfile.write(body)

    def _start(self, status, length, headers):
        self.send_response(status)
        for header in (headers | {"Content-Length": length}).items():
            self.send_header(*header)
        self.end_headers()

    def log_message(self, *_):
        pass
