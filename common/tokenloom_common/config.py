"""What the launcher tells the router."""

from collections.abc import Mapping
from dataclasses import dataclass

BLOCK_TOKENS = 16


@dataclass(frozen=True)
class Listen:
    """Sent at once, so that ports are bound and probes answered before the model loads."""

    hostname: str
    grpc_port: int
    http_port: int
    payload_limit: int
    max_connection_age: float


@dataclass(frozen=True)
class Bound:
    """The router's answer to `Listen`."""

    grpc_address: str
    http_address: str


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int  # A whole number of blocks.
    max_concurrent_requests: int


@dataclass(frozen=True)
class TextSetup:
    """How a model's tokens relate to text, and what requests default to."""

    tokenizer_json: str
    vocab_size: int
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, float]  # By request field.
    default_stop: tuple[str, ...]


@dataclass(frozen=True)
class Deployment:
    """Sent when the shards are ready."""

    model_id: str
    commit: str
    model_type: str
    dtype: str
    device: str
    shards: int
    backend: str
    kernel_path: str
    shared_memory: bool
    fingerprint: str
    version: str
    step_timeout: float
    limits: Limits
    text: TextSetup
    window: int | None = None  # No layer sees more tokens than this.


@dataclass(frozen=True)
class Serving:
    """The router's answer to `Deployment`."""
