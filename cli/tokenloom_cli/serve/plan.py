"""From the settings to all that the router and the shards are told. It starts no process."""

import contextlib
import hashlib
import json
import platform
from collections.abc import Mapping
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path

from loguru import logger

from tokenloom_cli.hub import snapshots
from tokenloom_cli.loading import support
from tokenloom_cli.loading.model import Model, load
from tokenloom_cli.serve import devices, drafting, machine, numa, sizing
from tokenloom_common import VERSION, fingerprints
from tokenloom_common.cache import CacheGroup
from tokenloom_common.config import Adapter, Deployment
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import Backend, Device, Dtype, KernelPath, Settings
from tokenloom_server.backends.cpu.kernel_paths import deviation, supported_paths
from tokenloom_server.config import NUMERICS_VERSION, TRITON_NUMERICS_VERSION, Fallback, ShardConfig

# These say how a config was saved, and nothing about the model.
_BOOKKEEPING = "_name_or_path", "transformers_version"
_FLOAT32_SHARE = 0.7  # Of the memory: the most that the fallback's weights may take for the sake of speed.


def read_model(settings: Settings, update: bool = False) -> tuple[snapshots.Snapshot, Model]:
    progress, check = not settings.json_output, partial(support.find_family, settings=settings)
    snapshot = snapshots.resolve(
        settings.model_id,
        settings.revision,
        update=update,
        show_progress=progress,
        check_config=check,
        stale_ok=not update,
    )
    return snapshot, load(snapshot.path, settings)


@dataclass(frozen=True)
class Plan:
    settings: Settings  # With the device and the backend chosen.
    hardware: devices.Hardware
    host: machine.Machine
    commit: str
    model: Model
    draft: Model | None
    size: sizing.Sizing
    cache_groups: tuple[CacheGroup, ...]
    cpus: tuple[numa.Cpus, ...] = ()  # For each of this host's shards, if they are bound.

    @property
    def kv_cache_dtype(self) -> str:
        return (self.settings.kv_cache_dtype if self.settings.int8_cache else self.model.dtype).value

    @property
    def weight_bytes(self) -> int:
        return sum(one.footprint.fixed_bytes for one in (self.model, self.draft) if one)

    @property
    def files(self) -> list[Path]:
        """Those that the shards read."""
        files = {*self.model.checkpoint.files, *(self.draft.checkpoint.files if self.draft else ())}
        if isinstance(form := self.model.form, Fallback):  # transformers reads these again too.
            files |= {path for name in ("config.json", "*.index.json", "*.py") for path in form.folder.glob(name)}
        return sorted(files)

    @property
    def shard_config(self) -> ShardConfig:
        text, size = self.model.text, self.size
        return ShardConfig(
            settings=self.settings,
            model=self.model.form,
            vocab_size=text.vocab_size,
            encoder_decoder=bool(text.decoder_start),
            tokenizer_json=text.tokenizer_json,
            dtype=self.model.dtype.value,
            kernel_path=self.hardware.kernel_path,
            threads=size.threads,
            spin=size.spin,
            cpus=self.cpus,
            limits=size.limits,
            pool_range=size.pool_range,
            draft=drafting.for_shards(self.draft),
            tower=self.model.tower,
            images=text.images,
        )

    def deployment(self, digests: Mapping[Path, str], adapters: tuple[Adapter, ...]) -> Deployment:
        """`digests` are those of the `files`."""
        settings, loaded, triton = self.settings, self.model, self.hardware.backend is Backend.triton
        architecture = None if isinstance(loaded.form, Fallback) else loaded.form.architecture
        return Deployment(
            model_id=settings.model_id,
            source=settings.model_id,
            commit=self.commit,
            shape=hashlib.sha256(repr(architecture).encode()).hexdigest(),
            model_type=loaded.model_type,
            dtype=loaded.dtype.value,
            quantization=loaded.quantization,
            kv_cache_dtype=self.kv_cache_dtype,
            device=settings.device.value,
            shards=settings.shards,
            backend=self.hardware.backend.value,
            kernel_path=self.hardware.kernel_path,
            shared_memory=settings.shares_memory,
            fingerprint=self._fingerprint([digests[path] for path in loaded.checkpoint.files]),
            version=VERSION,
            limits=self.size.limits,
            text=loaded.text,
            cache_groups=self.cache_groups,
            window=architecture.window if architecture else None,
            doubling_depth=self.size.doubling_depth,
            speculation=drafting.for_router(settings, loaded, self.draft),
            adapters=adapters,
            runtime_adapters=settings.runtime_adapters,
            served_names=settings.served_model_name,
            steps_in_flight=settings.steps_in_flight if triton else 1,
            work_per_token=loaded.footprint.active_parameters,
            image_hosts=settings.image_hosts,
            graph_rows=settings.cuda_graphs if triton else (),
        )

    def _fingerprint(self, digests: list[str]) -> str:
        """Covers what decides the bits, and nothing that does not, such as shards, threads and limits.

        Its first part comes from the checkpoint's files alone, so it is the same on every backend and in every release.
        """
        loaded, hardware, maths = self.model, self.hardware, None
        config = json.dumps({name: loaded.config[name] for name in loaded.config.keys() - _BOOKKEEPING}, sort_keys=True)
        if not isinstance(loaded.form, Fallback):  # Rotary scaling may follow --max-total-tokens.
            architecture = loaded.form.architecture
            encoder = architecture.encoder and replace(architecture.encoder, context=0)
            maths = replace(architecture, context=0, encoder=encoder)
        precision = loaded.dtype.value, loaded.quantization, self.kv_cache_dtype
        rest = (
            maths,
            loaded.tower and loaded.tower.architecture,
            loaded.text,
            precision,
            _arithmetic(hardware, loaded.dtype),
            NUMERICS_VERSION,
        )
        return fingerprints.make((digests, config), rest)


def make_plan(
    settings: Settings, hardware: devices.Hardware, host: machine.Machine | None = None, update: bool = False
) -> Plan:
    """A model that replaces another is planned for the `host` as it was found at the start."""
    settings = replace(settings, device=hardware.devices.kind, backend=hardware.backend)
    snapshot, loaded = read_model(settings, update)
    if isinstance(loaded.form, Fallback):
        hardware = replace(hardware, backend=Backend.transformers, kernel_path="")
        settings = replace(settings, backend=hardware.backend)
    if settings.backend is Backend.triton and settings.device is Device.cpu and loaded.dtype is Dtype.bfloat16:
        raise FatalError("Triton's interpreter cannot compute in bfloat16; pass --dtype float16 or float32")
    host = host or machine.inspect()
    if isinstance(loaded.form, Fallback) and _needs_float32(settings, loaded, host):
        _, loaded = read_model(replace(settings, dtype=Dtype.float32))
    plan = _sized(settings, hardware, host, snapshot.commit, loaded)
    nodes = numa.find_nodes() if settings.numa and settings.backend is Backend.native else []
    heads = min(one.footprint.heads for one in (loaded, plan.draft) if one)
    if not (settings.num_shard or settings.threads) and (shards := numa.default_shards(nodes, host.cores, heads)) > 1:
        split = replace(settings, num_shard=shards)
        with contextlib.suppress(FatalError):  # More shards take more memory, which must not shorten the context.
            other = _sized(split, hardware, host, snapshot.commit, load(snapshot.path, split))
            plan = other if other.size.limits.max_total_tokens >= plan.size.limits.max_total_tokens else plan
    _log_plan(plan.settings, plan.model, hardware, _all_hosts(settings, host), plan.size)
    return replace(plan, cpus=numa.place(nodes, plan.settings.own_ranks, plan.size.threads))


def _sized(settings: Settings, hardware: devices.Hardware, host: machine.Machine, commit: str, loaded: Model) -> Plan:
    draft = drafting.read_draft(settings, loaded)
    footprint = loaded.footprint.beside(draft.footprint) if draft else loaded.footprint
    narrow, cards = _narrow(loaded, hardware.kernel_path), hardware.devices.cards
    size = sizing.plan(settings, footprint, len(loaded.text.decoder_start), _all_hosts(settings, host), narrow, cards)
    return Plan(settings, hardware, host, commit, loaded, draft, size, footprint.cache_groups)


def _all_hosts(settings: Settings, host: machine.Machine) -> machine.Machine:
    """They are taken to be alike. The first one's limits hold for all."""
    return machine.Machine(settings.num_hosts * host.cores, settings.num_hosts * host.memory)


def _needs_float32(settings: Settings, loaded: Model, host: machine.Machine) -> bool:
    """torch is many times slower in a 16-bit type that the processor has no instruction to multiply."""
    if settings.dtype is not Dtype.auto or settings.device is not Device.cpu or loaded.dtype is Dtype.float32:
        return False
    if loaded.dtype is Dtype.bfloat16 and KernelPath.avx512_bf16 in supported_paths():
        return False
    if 2 * loaded.footprint.fixed_bytes > _FLOAT32_SHARE * host.memory:
        logger.warning(f"This processor is slow in {loaded.dtype}, and there is too little memory for float32")
        return False
    logger.info(f"Running in float32, which is faster on this processor; --dtype {loaded.dtype} halves the memory")
    return True


def _arithmetic(hardware: devices.Hardware, dtype: Dtype) -> tuple[str, ...]:
    if hardware.backend is Backend.native:  # Every path gives the same bits, unless the processor strays.
        return Backend.native, deviation(hardware.kernel_path) if dtype is Dtype.bfloat16 else ""
    # Triton compiles the kernels on the spot, so its version is part of the build.
    build = hardware.devices.triton, str(TRITON_NUMERICS_VERSION), platform.machine()
    return hardware.backend, hardware.devices.kind, hardware.kernel_path, *build


def _narrow(loaded: Model, kernel_path: str) -> bool:
    if loaded.quantization:
        return kernel_path in (KernelPath.avx512_bf16, KernelPath.avx512)
    return kernel_path == KernelPath.avx512_bf16 and loaded.dtype is Dtype.bfloat16


def _log_plan(
    settings: Settings, loaded: Model, hardware: devices.Hardware, host: machine.Machine, size: sizing.Sizing
) -> None:
    if isinstance(loaded.form, Fallback):
        logger.warning(
            f"{loaded.model_type} runs through the fallback: transformers, on one shard, and not exact. It computes "
            "one sequence at a time, and has no prefix cache, chunked prompts, quantization, adapters or speculation"
        )
    if hardware.backend is Backend.native and any(_arithmetic(hardware, loaded.dtype)[1:]):
        logger.warning(
            "This processor's bfloat16 instruction rounds otherwise than most, so this server has a fingerprint of its "
            "own. For the usual bits, at less speed, pass --kernel-path avx512"
        )
    precision = f"{loaded.dtype}, quantized to {loaded.quantization}," if loaded.quantization else loaded.dtype
    precision += " with an int8 KV cache" if settings.int8_cache else ""
    kernels = f"{hardware.backend} {hardware.kernel_path}".strip()
    for rank, card in enumerate(hardware.devices.cards):
        logger.info(f"{settings.device}:{rank} is {card.name}, with {card.free / 1e6:,.0f} MB free")
    logger.bind(shards=settings.shards, threads=size.threads, cores=host.cores).info(
        f"{loaded.model_type} in {precision} on {kernels} kernels; device: {settings.device}, "
        f"shards: {settings.shards}, threads each: {size.threads}, usable cores: {host.cores}"
    )
    if pooling := loaded.text.pooling:
        what = f"scores for {', '.join(pooling.labels):.200}" if pooling.labels else f"{pooling.outputs} dimensions"
        prompts = f", and has the prompts {', '.join(pooling.prompts)}" if any(pooling.prompts.values()) else ""
        logger.info(f"The model can {' and '.join(pooling.tasks)}, with {what}{prompts}")
    if settings.api_key or settings.api_keys or settings.api_keys_file:
        logger.info("Callers need an API key")
    if settings.tls_cert:
        logger.info("Callers need TLS and a certificate" if settings.tls_client_ca else "Callers need TLS")
    limits = {name: value for name, value in asdict(size.limits).items() if hasattr(settings, name)}
    if size.pool_range:  # The shards decide, and the router then says.
        del limits["max_batch_total_tokens"]
    logger.bind(**limits).info(
        "Limits: " + " ".join(f"--{name.replace('_', '-')} {value}" for name, value in limits.items())
    )
    if not (hardware.devices.cards or hardware.backend is Backend.triton):
        logger.info(f"The KV pool grows to {size.pool_bytes / 1e6:,.0f} MB, of {host.memory / 1e6:,.0f} MB available")
    if states := size.limits.state_slots:
        each = loaded.footprint.state_bytes / 1e6
        logger.bind(state_slots=states).info(
            f"Running sequences and cached prefixes share {states:,} recurrent states of {each:,.1f} MB each"
        )
    if defaults := {**loaded.text.sampling_defaults, **loaded.text.search_defaults}:
        logger.info(f"Sampling defaults from the checkpoint: {defaults}")
