"""What the commands that call a server over HTTP make of `--url`, `--api-key` and the TLS flags."""

import ssl
from pathlib import Path

from yarl import URL

from tokenloom_common.errors import FatalError


def root_of(url: str) -> str:
    """Without the `/v1` that OpenAI's clients are given."""
    try:
        usable = url.startswith(("http://", "https://")) and not set(url) & set("@?#") and URL(url).host
    except ValueError:
        usable = False
    if not usable:
        raise FatalError("--url must look like http://127.0.0.1:3000, with no user or query; a key goes in --api-key")
    return url.rstrip("/").removesuffix("/v1")


def authorization(api_key: str | None) -> dict[str, str]:
    key = (api_key or "").strip()
    if not (key.isascii() and key.isprintable()):
        raise FatalError("--api-key must be one line of printable ASCII characters")
    return {"authorization": f"Bearer {key}"} if key else {}


def tls(authority: Path | None, identity: Path | None) -> ssl.SSLContext | bool:
    if not (authority or identity):
        return True
    try:
        context = ssl.create_default_context(cafile=authority)
        if identity:
            context.load_cert_chain(identity)
    except OSError as error:
        raise FatalError(f"cannot read --tls-ca or --tls-identity as PEM: {error.strerror}") from None
    return context
