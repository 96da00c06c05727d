"""The settings of `launcher serve`. docs/flags.md describes them."""

import ipaddress
import json
import re
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path

from tokenloom_common.errors import FatalError


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"


class Dtype(StrEnum):
    bfloat16 = auto()
    float16 = auto()
    float32 = auto()

    @property
    def itemsize(self) -> int:
        return 4 if self is Dtype.float32 else 2


class Backend(StrEnum):
    native = auto()
    torch = auto()
    transformers = auto()


class KernelPath(StrEnum):
    avx512_bf16 = auto()
    avx2 = auto()
    portable = auto()


class GenerationConfig(StrEnum):
    none = auto()
    model = auto()


@dataclass(frozen=True)
class Settings:
    """None means that the value is derived from the model and the machine."""

    model_id: str
    revision: str | None = None
    num_shard: int = 1
    device: Device = Device.auto
    dtype: Dtype | None = None
    hostname: str = "127.0.0.1"
    grpc_port: int = 50051
    port: int = 3000
    max_input_tokens: int | None = None
    max_total_tokens: int | None = None
    max_batch_prefill_tokens: int | None = None
    max_batch_total_tokens: int | None = None
    max_concurrent_requests: int = 128
    payload_limit: int = 4 << 20
    default_stop: tuple[str, ...] = ()
    generation_config: GenerationConfig = GenerationConfig.none
    chat_template: Path | None = None
    served_model_name: tuple[str, ...] = ()
    cors_allow_origin: tuple[str, ...] = ()
    trust_remote_code: bool = False
    lora_adapters: tuple[tuple[str, str], ...] = ()  # Names and sources.
    runtime_adapters: bool = False
    json_output: bool = False
    backend: Backend = Backend.native
    kernel_path: KernelPath | None = None
    threads: int | None = None
    shared_memory: bool = True
    startup_timeout: float = 900
    step_timeout: float = 300
    max_connection_age: float = 45


def hostname(flag: str | None, environment: str | None) -> str:
    """Shells and Kubernetes put the machine's name in HOSTNAME, so it counts only when it is an IP address."""
    if flag:
        return flag
    try:
        return str(ipaddress.ip_address(environment or ""))
    except ValueError:
        return Settings.hostname


def listed(values: list[str] | None) -> tuple[str, ...]:
    """Each value may hold several entries, with commas between."""
    return tuple(entry.strip() for value in values or () for entry in value.split(",") if entry.strip())


def origins(values: list[str] | None) -> tuple[str, ...]:
    """Spelt as a browser sends them."""
    spelt = tuple(entry.lower().removesuffix("/") for value in listed(values) for entry in value.split())
    for origin in spelt:
        if not re.fullmatch(r"\*|[a-z][a-z+.-]*://[^/*]+", origin):
            raise FatalError(f"--cors-allow-origin must be * or look like https://example.com, but is {origin!r}")
    return tuple(re.sub(r"^(http://.*):80$|^(https://.*):443$", r"\1\2", origin) for origin in spelt)


def adapters(values: list[str] | None) -> tuple[tuple[str, str], ...]:
    """Each value lists `name=source`, or a bare source that is also the name, with commas between."""
    sources: dict[str, str] = {}
    for entry in listed(values):
        name, named, source = (part.strip() for part in entry.partition("="))
        if not named:
            name, source = entry.partition("@")[0], entry
        if name in sources:
            raise FatalError(f"--lora-adapters has the name {name!r} twice")
        sources[name] = source
    return tuple(sources.items())


def stop_strings(flag: str, values: list[str] | None) -> tuple[str, ...]:
    """Each value is one stop string, or a JSON list of them, which can spell newlines."""
    return tuple(stop for value in values or () for stop in _stops_in(flag, value))


def _stops_in(flag: str, value: str) -> list[str]:
    if re.match(r'\s*\[\s*"', value):
        try:
            stops = json.loads(value)
        except ValueError as error:
            raise FatalError(f"{flag} starts like a JSON list, but is not one: {error}") from None
        if not all(isinstance(stop, str) for stop in stops):
            raise FatalError(f"{flag} must list only strings")
        return list(stops)
    if re.search(r"\\[nrt]", value):
        raise FatalError(f'{flag} has a backslash escape outside JSON; give it as a list, such as ["\\n"]')
    return [value]
