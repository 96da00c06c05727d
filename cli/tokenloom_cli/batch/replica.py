"""One server, as the batch calls it over HTTP."""

import json
from dataclasses import dataclass

import aiohttp

from tokenloom_cli.batch.rows import Row
from tokenloom_common.errors import FatalError, one_line

_PROBE_SECONDS = 30
_ROWS_FAULT = 400, 404, 413, 422, 500
_NO_ONES_FAULT = 408, 429
# What reading a body of another shape raises.
_MALFORMED = ValueError, LookupError, TypeError, AttributeError


class UnavailableError(Exception):
    """The request broke off or was turned away, and may succeed later or elsewhere."""


class OverloadedError(Exception):
    def __init__(self, retry_after: str) -> None:
        self.seconds = min(max(1, int(retry_after)), 60) if retry_after.isdecimal() else 1


@dataclass(frozen=True)
class Info:
    model: str
    fingerprint: str
    queue_slots: int


@dataclass(frozen=True)
class Answer:
    """A reply, or a refusal that is the row's own."""

    status: int
    body: bytes  # JSON.
    fingerprint: str = ""
    prompt_tokens: int = 0
    cached_tokens: int = 0
    output_tokens: int = 0


class Replica:
    def __init__(self, session: aiohttp.ClientSession, url: str, timeout: float) -> None:
        self._session, self.url, self._timeout = session, url, timeout

    async def info(self) -> Info:
        """Only a server that takes requests answers this."""
        status, body = await self._call("GET", "/info", _PROBE_SECONDS)
        if status >= 500 or status in _NO_ONES_FAULT:
            raise UnavailableError(f"HTTP {status}")
        try:
            fields = json.loads(body)
            return Info(str(fields["model_id"]), str(fields["fingerprint"]), int(fields["max_concurrent_requests"]))
        except _MALFORMED:
            raise FatalError(f"{self.url}/info does not answer as Tokenloom does (HTTP {status}); see --url") from None

    async def is_silent(self) -> bool:
        """A machine that has frozen or vanished closes no connection."""
        timeout = aiohttp.ClientTimeout(total=_PROBE_SECONDS)
        try:
            async with self._session.get(f"{self.url}/health/live", timeout=timeout, allow_redirects=False):
                return False
        except (aiohttp.ClientError, TimeoutError) as error:
            return isinstance(error, TimeoutError)

    async def send(self, row: Row, request: bytes) -> Answer:
        headers = {"content-type": "application/json", "x-request-id": row.id}
        status, body = await self._call("POST", row.route, self._timeout, request, headers)
        try:
            fields = json.loads(body.decode())
            if status == 200:
                usage = fields["usage"]
                cached = usage.get("prompt_tokens_details", {}).get("cached_tokens", 0)
                tokens = usage["prompt_tokens"], cached, usage.get("completion_tokens", 0)
                return Answer(status, body, fields["system_fingerprint"], *tokens)
            if status in _ROWS_FAULT and fields["error"]["message"]:
                return Answer(status, body)
        except _MALFORMED:
            pass  # The answer is a proxy's.
        if status == 413:
            return Answer(status, json.dumps({"error": {"message": "the request is too large for a proxy"}}).encode())
        raise UnavailableError(f"HTTP {status}" + (" with a body that is no reply" if status == 200 else ""))

    async def _call(
        self, method: str, path: str, seconds: float, data: bytes | None = None, headers: dict[str, str] | None = None
    ) -> tuple[int, bytes]:
        timeout = aiohttp.ClientTimeout(total=seconds)
        try:
            async with self._session.request(
                method, self.url + path, data=data, headers=headers, timeout=timeout, allow_redirects=False
            ) as response:
                status, body = response.status, await response.read()
        except aiohttp.ClientConnectorCertificateError as error:
            raise FatalError(f"{self.url} is not trusted (see --tls-ca): {error.certificate_error}") from None
        except aiohttp.ClientResponseError:
            raise FatalError(f"{self.url} does not speak HTTP/1; give --url the HTTP port, not gRPC's") from None
        except TimeoutError:
            raise UnavailableError(f"no answer in {seconds:g} s") from None
        except aiohttp.ClientError as error:
            raise UnavailableError(one_line(error)) from None
        if status in (401, 403):
            hint = "--api-key" if status == 401 else "--api-key, and the server's --allowed-hosts"
            raise FatalError(f"{self.url} answered HTTP {status}; check {hint}")
        if status == 429 and data:
            raise OverloadedError(response.headers.get("retry-after", ""))
        return status, body
