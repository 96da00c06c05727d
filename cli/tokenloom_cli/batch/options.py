"""The command's flags, apart from those of a server of its own."""

from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Options:
    input: Path
    output: Path
    url: tuple[str, ...]
    part: int
    parts: int
    seed: int
    priority: int
    concurrency: int | None
    mix_fingerprints: bool
    wait: float
    timeout: float
    api_key: str | None
    tls_ca: Path | None
    tls_identity: Path | None
