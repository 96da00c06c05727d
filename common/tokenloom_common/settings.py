"""The settings of `launcher serve`, each declared once.

The command line, its help and `--config` are made from these fields, and every process of a server gets the whole
object. So a new setting takes a field here, and the code that reads it.
"""

import hmac
import re
from dataclasses import KW_ONLY, dataclass, field, fields
from enum import StrEnum, auto
from functools import partial
from pathlib import Path

from tokenloom_common import flags, object_urls
from tokenloom_common.errors import FatalError
from tokenloom_common.flags import Flag, count, flag, port_number, seconds

_SHORTEST_SECRET = 16


class Device(StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"
    xpu = "xpu"
    mps = "mps"


class Dtype(StrEnum):
    auto = "auto"
    bfloat16 = "bfloat16"
    float16 = "float16"
    float32 = "float32"


class KvCacheDtype(StrEnum):
    auto = "auto"
    int8 = "int8"


class Quantize(StrEnum):
    int8 = auto()
    int4 = auto()
    # A checkpoint says these of itself. TGI wants to be told.
    gptq = auto()
    awq = auto()

    @property
    def bits(self) -> int | None:
        return {Quantize.int8: 8, Quantize.int4: 4}.get(self)


class Backend(StrEnum):
    native = auto()
    triton = auto()
    torch = auto()
    transformers = auto()


class KernelPath(StrEnum):
    avx512_bf16 = auto()
    avx512 = auto()
    avx2 = auto()
    portable = auto()


class GenerationConfig(StrEnum):
    none = auto()
    model = auto()


class LogLevel(StrEnum):
    debug = auto()
    info = auto()
    warning = auto()
    error = auto()


# The docstring of each class below is its heading in the help. None means that the value is derived, or off.


@dataclass(frozen=True)
class _Model:
    """Model"""

    model_id: str = flag(
        "", "MODEL_ID", "A Hub id, a folder, a GGUF file, or an s3:// or gs:// URL. Also MODEL.", "MODEL"
    )
    _: KW_ONLY
    revision: str | None = flag(None, "REVISION", "A Hub branch, tag or commit.", "REVISION", shown_default="main")
    dtype: Dtype = flag(Dtype.auto, "DTYPE", "Of the weights and the KV cache. 'auto' is the checkpoint's.")
    quantize: Quantize | None = flag(
        None, "QUANTIZE", "Round the weights to int8 or int4, or confirm a checkpoint's kind."
    )
    kv_cache_dtype: KvCacheDtype = flag(
        KvCacheDtype.auto,
        "KV_CACHE_DTYPE",
        "'int8' halves the KV cache, as fp8 does elsewhere. 'auto' follows --dtype.",
    )
    speculate: int | None = count(
        None,
        "SPECULATE",
        "The most draft tokens to guess in a step; 0 turns speculation off.",
        0,
        64,
        shown_default="8, or 3 with a draft head; on a GPU, 0 without a draft",
    )
    draft_model: str | None = flag(
        None, "TOKENLOOM_DRAFT_MODEL", "A small model that proposes draft tokens, in place of n-grams.", "MODEL"
    )
    draft_revision: str | None = flag(None, "TOKENLOOM_DRAFT_REVISION", "The draft model's Hub revision.", "REVISION")
    generation_config: GenerationConfig = flag(
        GenerationConfig.none, "GENERATION_CONFIG", "'model' takes sampling and beam defaults from the checkpoint."
    )
    default_stop: tuple[str, ...] = flag(
        (),
        "DEFAULT_STOP",
        "A stop string, or a JSON list of them, for requests with none.",
        "TEXT",
        parse=partial(flags.stop_strings, "--default-stop"),
    )
    chat_template: Path | None = flag(
        None, "CHAT_TEMPLATE", "A Jinja chat template.", "FILE", shown_default="the model's"
    )
    served_model_name: tuple[str, ...] = flag(
        (), "SERVED_MODEL_NAME", "Other names for the model.", "NAME,...", parse=flags.listed
    )
    trust_remote_code: bool = flag(False, "TRUST_REMOTE_CODE", "Run the Python that comes with a model.")
    lora_adapters: tuple[tuple[str, str], ...] = flag(
        (), "LORA_ADAPTERS", "LoRA or prompt-tuning adapters.", "NAME=SOURCE,...", parse=flags.adapters
    )
    runtime_adapters: bool = flag(False, "TOKENLOOM_RUNTIME_ADAPTERS", "Let Admin load and unload adapters.")


@dataclass(frozen=True, kw_only=True)
class _Limits:
    """Limits"""

    max_input_tokens: int | None = count(
        None,
        "MAX_INPUT_TOKENS MAX_INPUT_LENGTH",
        "The longest prompt.",
        shown_default="the total less one",
        aliases=("--max-input-length",),
    )
    max_total_tokens: int | None = count(
        None, "MAX_TOTAL_TOKENS", "The most tokens in a prompt and its output.", 2, shown_default="the model's context"
    )
    max_batch_prefill_tokens: int | None = count(
        None, "MAX_BATCH_PREFILL_TOKENS", "Prompt tokens computed in one step.", shown_default="derived"
    )
    max_batch_total_tokens: int | None = count(
        None, "MAX_BATCH_TOTAL_TOKENS", "The size of the KV pool, in tokens.", shown_default="derived"
    )
    max_concurrent_requests: int = count(128, "MAX_CONCURRENT_REQUESTS", "Choices queued or running; more are refused.")
    max_image_tokens: int = count(
        4096, "TOKENLOOM_MAX_IMAGE_TOKENS", "A larger image is scaled down. 0 switches images off.", 0, 16_384
    )
    payload_limit: int = count(4 << 20, "PAYLOAD_LIMIT", "The largest request, in bytes.")


@dataclass(frozen=True, kw_only=True)
class _Hardware:
    """Hardware"""

    device: Device = flag(
        Device.auto, "DEVICE", "'auto' takes CUDA if it is there. CUDA_VISIBLE_DEVICES picks the GPUs."
    )
    num_shard: int | None = count(
        None,
        "NUM_SHARD",
        "Shard processes to split the model over.",
        high=256,
        shown_default="1, or one for each NUMA node",
    )
    threads: int | None = count(
        None, "TOKENLOOM_THREADS", "Threads for each shard.", high=1024, shown_default="usable cores over shards"
    )
    numa: bool = flag(
        True, "TOKENLOOM_NUMA", "Bind each shard to a NUMA node, and by default run one for each.", negatable=True
    )
    shared_memory: bool = flag(
        True, "TOKENLOOM_SHARED_MEMORY", "Shards exchange through shared memory, or else through gloo.", negatable=True
    )
    backend: Backend | None = flag(
        None,
        "TOKENLOOM_BACKEND",
        "'torch' is the slow reference, and 'transformers' the fallback.",
        shown_default="native on a CPU, triton on CUDA",
    )
    kernel_path: KernelPath | None = flag(
        None, "TOKENLOOM_KERNEL_PATH", "The native kernels' instruction set.", shown_default="the best here"
    )
    cuda_memory_fraction: float = flag(
        0.9, "CUDA_MEMORY_FRACTION", "The share of each GPU's memory to take, up to 1.", "SHARE"
    )
    cuda_graphs: tuple[int, ...] = flag(
        (1, 4, 16, 32, 64, 96, 128, 192, 256, 384, 512),
        "CUDA_GRAPHS",
        "The numbers of tokens in a step that get a CUDA graph; 0 for none.",
        "N,...",
        parse=flags.graph_sizes,
        adds_up=False,
    )
    steps_in_flight: int = count(
        2, "TOKENLOOM_STEPS_IN_FLIGHT", "With 2, a GPU has its next step before it ends the last.", high=2
    )
    cpu_embedding: bool = flag(False, "TOKENLOOM_CPU_EMBEDDING", "Keep the embedding in host memory.", negatable=True)


@dataclass(frozen=True, kw_only=True)
class _Network:
    """Network"""

    # Shells and Kubernetes put the machine's name in HOSTNAME.
    hostname: str = flag(
        "127.0.0.1",
        "HOSTNAME",
        "The address to listen on. The variable counts only if it is an IP address.",
        "ADDRESS",
        counts=flags.is_ip_address,
    )
    grpc_port: int = port_number(50051, "GRPC_PORT", "The gRPC port; 0 picks a free one.")
    port: int = port_number(3000, "PORT", "The HTTP port; 0 picks a free one.", aliases=("-p",))
    probe_port: int | None = port_number(None, "TOKENLOOM_PROBE_PORT", "A plaintext port for gRPC health checks.")
    prometheus_port: int | None = port_number(None, "PROMETHEUS_PORT", "A plaintext port for /metrics and HTTP probes.")
    event_ids: bool = flag(
        True, "TOKENLOOM_EVENT_IDS", "Give server-sent events the ids that resume a stream.", negatable=True
    )
    cors_allow_origin: tuple[str, ...] = flag(
        (), "CORS_ALLOW_ORIGIN", "Let pages from these origins call the HTTP port.", "ORIGIN,...", parse=flags.origins
    )
    allowed_hosts: tuple[str, ...] = flag(
        (),
        "TOKENLOOM_ALLOWED_HOSTS",
        "Names under which a proxy may call a keyless loopback server.",
        "NAME,...",
        parse=flags.host_names,
    )
    image_hosts: tuple[str, ...] = flag(
        (), "TOKENLOOM_IMAGE_HOSTS", "Fetch images' URLs from these hosts.", "NAME,...", parse=flags.host_names
    )
    max_connection_age: float = seconds(
        45, "TOKENLOOM_MAX_CONNECTION_AGE", "gRPC callers reconnect after this; open calls go on."
    )


@dataclass(frozen=True, kw_only=True)
class _Lifecycle:
    """Starting and stopping"""

    startup_timeout: float = seconds(900, "TOKENLOOM_STARTUP_TIMEOUT", "For each phase of the start but the download.")
    step_timeout: float = seconds(300, "TOKENLOOM_STEP_TIMEOUT", "For one step; a longer one restarts the shards.")
    max_restarts: int = count(
        5, "TOKENLOOM_MAX_RESTARTS", "Restarts of the shards in a row, before the server ends.", 0
    )
    drain_delay: float = seconds(0, "TOKENLOOM_DRAIN_DELAY", "After SIGTERM, new requests are taken for this long.", 0)
    graceful_termination_timeout: float = seconds(
        90, "GRACEFUL_TERMINATION_TIMEOUT", "Open requests then have this long to finish.", 0
    )


@dataclass(frozen=True, kw_only=True)
class _Telemetry:
    """Logs and traces"""

    log_level: LogLevel = flag(LogLevel.info, "TOKENLOOM_LOG_LEVEL", "The least severe lines to log.")
    json_output: bool = flag(False, "JSON_OUTPUT", "Log one JSON object a line.")
    otlp_endpoint: str | None = flag(None, "OTLP_ENDPOINT", "Sends traces there, over gRPC.", "URL")
    otlp_service_name: str | None = flag(
        None, "OTLP_SERVICE_NAME", "The server's name in traces. OTEL_SERVICE_NAME sets it too.", "NAME"
    )


@dataclass(frozen=True, kw_only=True)
class _CacheEvents:
    """Cache events"""

    kv_events_endpoint: str | None = flag(
        None,
        "TOKENLOOM_KV_EVENTS_ENDPOINT",
        "Publishes the prefix cache's changes over ZeroMQ. tcp://*:PORT listens, and tcp://HOST:PORT connects.",
        "URL",
    )
    kv_events_secret: str | None = flag(
        None,
        "TOKENLOOM_KV_EVENTS_SECRET",
        "Masks the events' token ids in a way that llm-d can match. The same on all replicas.",
        "SECRET",
        secret=True,
    )
    kv_events_plain_tokens: bool = flag(
        False, "TOKENLOOM_KV_EVENTS_PLAIN_TOKENS", "Puts real token ids in the events, so subscribers can read prompts."
    )
    kv_events_replica: str | None = flag(
        None,
        "TOKENLOOM_KV_EVENTS_REPLICA",
        "This replica's name in the events. llm-d expects its IP address and HTTP port.",
        "ADDRESS:PORT",
        shown_default="the HTTP port's address",
    )


@dataclass(frozen=True, kw_only=True)
class _Access:
    """Access"""

    api_key: str | None = flag(
        None, "TOKENLOOM_API_KEY API_KEY", "A key for the tenant 'default'.", "KEY", secret=True, guards=True
    )
    api_keys: str | None = flag(
        None, "TOKENLOOM_API_KEYS", "Keys for several tenants.", "TENANT=KEY,...", secret=True, guards=True
    )
    api_keys_file: Path | None = flag(
        None, "TOKENLOOM_API_KEYS_FILE", "A file of TENANT=KEY lines.", "FILE", guards=True
    )
    admin_key: str | None = flag(None, "TOKENLOOM_ADMIN_KEY", "Turns the Admin service on.", "KEY", secret=True)
    admin_key_file: Path | None = flag(None, "TOKENLOOM_ADMIN_KEY_FILE", "A file with the admin key.", "FILE")
    tls_cert: Path | None = flag(None, "TOKENLOOM_TLS_CERT", "Turns TLS on, with this PEM chain.", "FILE", guards=True)
    tls_key: Path | None = flag(None, "TOKENLOOM_TLS_KEY", "The certificate's key, if the chain lacks it.", "FILE")
    tls_client_ca: Path | None = flag(
        None, "TOKENLOOM_TLS_CLIENT_CA", "Callers need a certificate from this authority.", "FILE", guards=True
    )


@dataclass(frozen=True, kw_only=True)
class _Hosts:
    """Several hosts"""

    num_hosts: int = count(1, "TOKENLOOM_NUM_HOSTS LWS_GROUP_SIZE", "Hosts to spread the shards over.")
    host_rank: int = count(0, "TOKENLOOM_HOST_RANK LWS_WORKER_INDEX", "This host's number. 0 runs the router.", 0)
    master_addr: str | None = flag(None, "LWS_LEADER_ADDRESS MASTER_ADDR", "The first host's address.", "HOST")
    master_port: int = port_number(29500, "MASTER_PORT", "Where the others join it.", 1)
    cluster_secret: str | None = flag(
        None, "TOKENLOOM_CLUSTER_SECRET", "A secret that all the hosts share.", "SECRET", secret=True
    )


@dataclass(frozen=True)
class Cluster:
    """The hosts that share the shards. The first runs the router."""

    hosts: int
    host: int
    address: str
    port: int
    secret: str = field(repr=False)

    def token(self, purpose: str) -> str:
        """One for each purpose, so that whoever is shown one cannot make another."""
        return hmac.new(self.secret.encode(), purpose.encode(), "sha256").hexdigest()


@dataclass(frozen=True)
class Settings(_Hosts, _Access, _CacheEvents, _Telemetry, _Lifecycle, _Network, _Hardware, _Limits, _Model):
    def __post_init__(self) -> None:
        for source in self.model_id, self.draft_model or "", *(source for _, source in self.lora_adapters):
            object_urls.parse(source)  # It refuses a URL with credentials, before any log line can quote it.
        if not self.tls_cert and (self.tls_key or self.tls_client_ca):
            raise FatalError("--tls-key and --tls-client-ca need --tls-cert")
        if not 0 < self.cuda_memory_fraction <= 1:
            raise FatalError(
                f"--cuda-memory-fraction must be above 0 and at most 1, but is {self.cuda_memory_fraction:g}"
            )
        if self.draft_revision and not self.draft_model:
            raise FatalError("--draft-revision needs --draft-model")
        if self.admin_key and self.admin_key_file:
            raise FatalError("give --admin-key or --admin-key-file, not both")
        if self.runtime_adapters and not (self.admin_key or self.admin_key_file or self.host_rank):
            raise FatalError("--runtime-adapters needs --admin-key or --admin-key-file")
        if self.host_rank >= self.num_hosts:
            raise FatalError(
                f"--host-rank is {self.host_rank}, but must be below --num-hosts, which is {self.num_hosts}"
            )
        if self.cluster:
            self._check_cluster(self.cluster)
        if self.kv_events_endpoint:
            self._check_cache_events(self.kv_events_endpoint)

    def _check_cache_events(self, endpoint: str) -> None:
        found = re.fullmatch(r"tcp://(\*|[\w.-]+|\[[0-9a-fA-F:.]+]):([0-9]{1,5})", endpoint.strip(), re.ASCII)
        if not found or not (0 if found[1] == "*" else 1) <= int(found[2]) <= 65535:
            forms = "tcp://*:PORT to listen, or tcp://HOST:PORT to connect"
            raise FatalError(f"--kv-events-endpoint must be {forms}, but is {endpoint!r:.200}")
        if found[1] in ("0.0.0.0", "[::]"):
            raise FatalError(f"--kv-events-endpoint cannot connect to {found[1]}; to listen, give tcp://*:{found[2]}")
        if self.kv_events_secret is not None and len(self.kv_events_secret.strip()) < _SHORTEST_SECRET:
            raise FatalError(f"--kv-events-secret must have at least {_SHORTEST_SECRET} characters")
        if self.kv_events_secret and self.kv_events_plain_tokens:
            raise FatalError("give --kv-events-secret or --kv-events-plain-tokens, not both")
        if "@" in (self.kv_events_replica or ""):
            raise FatalError("--kv-events-replica may not have an @, which separates the parts of the events' topic")

    def _check_cluster(self, cluster: Cluster) -> None:
        if self.shards % (hosts := cluster.hosts):
            raise FatalError(f"--num-shard counts the shards of all {hosts} hosts, so it must be a multiple of {hosts}")
        if not self.master_addr:
            raise FatalError("several hosts need --master-addr, the first host's address")
        if self.master_addr.count(":") == 1 or "]:" in self.master_addr:
            raise FatalError("--master-addr takes only a name or an address; give the port as --master-port")
        if len(cluster.secret) < _SHORTEST_SECRET:
            raise FatalError(f"several hosts need the same --cluster-secret, of at least {_SHORTEST_SECRET} characters")

    @property
    def cluster(self) -> Cluster | None:
        """None on one host, where a stray MASTER_ADDR then does no harm."""
        if self.num_hosts == 1:
            return None
        address, secret = (self.master_addr or "").strip("[] "), (self.cluster_secret or "").strip()
        return Cluster(self.num_hosts, self.host_rank, address, self.master_port, secret)

    @property
    def shards(self) -> int:
        return self.num_shard or 1

    @property
    def int8_cache(self) -> bool:
        return self.kv_cache_dtype is KvCacheDtype.int8

    @property
    def own_ranks(self) -> range:
        each = self.shards // self.num_hosts
        return range(self.host_rank * each, (self.host_rank + 1) * each)

    @property
    def shares_memory(self) -> bool:
        return self.shared_memory and self.num_hosts == 1 < self.shards and self.backend is Backend.native


FLAGS: dict[str, Flag] = {one.name: one.metadata["flag"] for one in fields(Settings)}
# The settings under each heading.
GROUPS = {str(group.__doc__): [one.name for one in fields(group)] for group in reversed(Settings.__bases__)}
