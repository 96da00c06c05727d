"""Settles the device and the backend, and refuses what this host cannot run."""

import ctypes
import json
import subprocess
import sys
from dataclasses import dataclass
from importlib.util import find_spec

from loguru import logger

from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Backend, Device, Settings
from tokenloom_server.backends.cpu.kernel_paths import supported_paths

_OLDEST_CAPABILITY = 80  # Tensor cores have had bfloat16 since then.


@dataclass(frozen=True)
class Card:
    name: str
    capability: int  # CUDA's, as in sm_90.
    free: int  # Bytes, as is the total.
    total: int


@dataclass(frozen=True)
class Devices:
    """Those of one kind on this host."""

    kind: Device = Device.cpu
    count: int = 0
    cards: tuple[Card, ...] = ()  # Those that the shards will take.
    torch: str = ""  # Its version.
    triton: str = ""  # Its version, and its assemblers'.
    built: bool = True  # Whether this torch is built for them.

    @property
    def absence(self) -> str:
        if self.built:
            return f"torch {self.torch} sees no such device; check the driver, and that this process may use it"
        return f"torch {self.torch} is not built for {self.kind}; install a build that is"


@dataclass(frozen=True)
class Hardware:
    devices: Devices
    backend: Backend
    kernel_path: str


def find(settings: Settings) -> Devices:
    native = settings.backend is Backend.native or settings.kernel_path
    if settings.device not in (Device.auto, Device.cpu):
        if native:
            raise FatalError(f"--backend native and --kernel-path are for the CPU, and --device is {settings.device}")
        if not (devices := _probe(settings.device, settings)).count:
            raise FatalError(f"--device is {settings.device}, but {devices.absence}")
        return devices
    if settings.device is Device.cpu or native or not _has_cuda_driver():
        return Devices()
    if not (devices := _probe(Device.cuda, settings)).count:
        logger.warning(f"Running on the CPU: there is a CUDA driver, but {devices.absence}")
        return Devices()
    return devices


def choose(settings: Settings, devices: Devices) -> Hardware:
    kind, shards = devices.kind, settings.shards // settings.num_hosts
    if kind is not Device.cpu and shards > devices.count:
        noun = "devices" if devices.count > 1 else "device"
        raise FatalError(
            f"this host would run {shards} shards, but has {devices.count} {kind} {noun}, "
            "and each shard needs its own; lower --num-shard, or pass --device cpu"
        )
    backend = settings.backend or {Device.cpu: Backend.native, Device.cuda: Backend.triton}.get(kind, Backend.torch)
    if backend is Backend.native:
        return Hardware(devices, backend, _native_path(settings))
    return Hardware(devices, backend, _triton_path(settings, devices) if backend is Backend.triton else "")


def _has_cuda_driver() -> bool:
    """A quick look, which spares a start on the CPU the seconds that asking torch takes."""
    try:
        ctypes.CDLL("libcuda.so.1")
    except OSError:
        return False
    return True


def _probe(kind: Device, settings: Settings) -> Devices:
    command = [
        sys.executable,
        "-P",
        "-m",
        "tokenloom_server.probe",
        kind,
        str(settings.shards // settings.num_hosts),
    ]
    try:
        probe = subprocess.run(command, capture_output=True, text=True, timeout=settings.startup_timeout)
    except subprocess.TimeoutExpired:
        raise FatalError(f"the {kind} driver did not answer within {settings.startup_timeout:g} s") from None
    if probe.returncode:
        lines = probe.stderr.strip().splitlines() or [f"status {probe.returncode}"]
        cause = next((line for line in reversed(lines) if "Error: " in line), lines[-1])
        raise FatalError(f"torch cannot use the {kind} devices: {cause}; to do without them, pass --device cpu")
    found = json.loads(probe.stdout.splitlines()[-1])
    return Devices(kind, **found | {"cards": tuple(Card(**card) for card in found["cards"])})


def _native_path(settings: Settings) -> str:
    try:
        paths = supported_paths()
    except ModuleNotFoundError:
        raise FatalError("this install has no CPU kernels; pass --backend torch, or --device mps on a Mac") from None
    if settings.kernel_path and settings.kernel_path not in paths:
        raise FatalError(
            f"this processor cannot run --kernel-path {settings.kernel_path}; it can run {', '.join(paths)}"
        )
    return str(settings.kernel_path or paths[0])


def _triton_path(settings: Settings, devices: Devices) -> str:
    if not find_spec("triton"):
        raise FatalError("the triton backend needs the triton package; run: pip install triton")
    if devices.kind is Device.cpu:
        if settings.device is Device.auto:
            raise FatalError("--backend triton needs a CUDA device; with --device cpu it is interpreted, for tests")
        return "interpreter"
    if devices.kind is not Device.cuda:
        raise FatalError(f"--backend triton runs on CUDA, and --device is {devices.kind}")
    first = devices.cards[0]
    if other := next((card for card in devices.cards if card.capability != first.capability), None):
        raise FatalError(f"{first.name} and {other.name} may round differently; choose with CUDA_VISIBLE_DEVICES")
    if first.capability < _OLDEST_CAPABILITY:
        raise FatalError(
            f"the triton backend needs compute capability 8.0, and {first.name} has {first.capability / 10}; "
            "pass --backend torch or --device cpu"
        )
    return f"sm_{first.capability}"
