"""What the launcher and the router tell each other."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from tokenloom_common.cache import ONE_GROUP, CacheGroup
from tokenloom_common.images import ImageSetup

# TGI's clients send these when they mean whatever is served.
ANY_MODEL = ("", "tgi", "dummy")
DEFAULT_TENANT = "default"


def most_sequences(max_concurrent_requests: int) -> int:
    """The most that the shards hold at once. Tenants under their share may overdraw the queue by as much again."""
    return 2 * max_concurrent_requests


@dataclass(frozen=True)
class Bound:
    """The router's answer to the settings, which it gets first so that probes are answered while the model loads."""

    grpc_address: str
    http_address: str
    probe_address: str | None = None
    metrics_address: str | None = None


@dataclass(frozen=True)
class Limits:
    max_input_tokens: int
    max_total_tokens: int
    max_batch_prefill_tokens: int
    max_batch_total_tokens: int  # A whole number of blocks.
    max_concurrent_requests: int
    # These two follow from the model, and have no flags.
    max_output_tokens: int
    max_prompt_logprobs_tokens: int
    state_slots: int = 0  # For the states of a model's recurrent layers.

    @property
    def max_tokenize_length(self) -> int:
        """In characters. Ordinary text has four or five to a token, so this takes any that fills the context."""
        return max(1 << 18, 8 * self.max_total_tokens)

    def step_rows(self, encoder: bool) -> int:
        """Beyond its budget, a step has one token of each other sequence, or the rest of one source."""
        return self.max_batch_prefill_tokens + (self.max_input_tokens if encoder else self.max_concurrent_requests)


@dataclass(frozen=True)
class ChatTemplate:
    source: str
    source_for_tools: str  # Some models have a second template.
    special_tokens: Mapping[str, str]  # By the variable that a template knows each by, such as bos_token.
    response_template: Mapping[str, Any] | None = None  # The tokenizer's description of a reply, for transformers.


@dataclass(frozen=True)
class Pooling:
    """What a model that generates nothing gives for a text."""

    outputs: int
    labels: tuple[str, ...] = ()  # One for each output. Empty if the outputs are an embedding.
    activation: Literal["softmax", "sigmoid", "none"] = "none"  # From a classifier's outputs to its scores.
    normalized: bool = False
    reads_whole: bool = True  # Or else a text can be computed in chunks, and its start can be cached.
    prompts: Mapping[str, str] = field(default_factory=dict)  # By name, texts to put before an input.
    default_prompt: str = ""  # A name.
    pools_prompt: bool = True
    lower_case: bool = False
    templated: bool = False  # Whether its inputs go through the chat template.
    opens_reply: bool = False  # Whether that then adds the start of a reply.
    padding: int | None = None  # A token that does not count at a text's end.

    @property
    def tasks(self) -> tuple[Literal["embed", "rerank", "classify"], ...]:
        return ("embed",) if not self.labels else ("rerank", "classify") if self.outputs == 1 else ("classify",)


@dataclass(frozen=True)
class TextSetup:
    """How a model's tokens relate to text, and what requests default to."""

    tokenizer_json: str
    vocab_size: int
    bos_token_id: int | None
    eos_token_ids: tuple[int, ...]
    sampling_defaults: Mapping[str, float]  # By request field.
    default_stop: tuple[str, ...]
    decoder_start: tuple[int, ...] = ()  # What an encoder-decoder's decoder begins with. Empty for any other model.
    chat_template: ChatTemplate | None = None
    # By request field, and `forced_eos_token_id`. All but `no_repeat_ngram_size` apply only to a beam search.
    search_defaults: Mapping[str, float] = field(default_factory=dict)
    pooling: Pooling | None = None
    images: ImageSetup | None = None


@dataclass(frozen=True)
class Adapter:
    """An adapter that the launcher has read and checked. The router keeps it, and sends it to every new shard."""

    name: str
    digest: str  # Of all in it that decides the bits.
    virtual_tokens: int = 0  # 0 for LoRA.
    memory: int = 0  # The bytes that the launcher has set aside for it.
    plan: str = field(default="", repr=False, compare=False)  # What the tensors mean, for the shards.
    tensors: bytes = field(default=b"", repr=False, compare=False)  # A safetensors file.


@dataclass(frozen=True)
class PrepareAdapter:
    """Sent by the router while it serves. The answer is an `AdapterAnswer`."""

    name: str
    source: str


@dataclass(frozen=True)
class AdapterAnswer:
    adapter: Adapter | None
    refusal: str = ""
    field: str = "source"  # Of the request: the one at fault.


@dataclass(frozen=True)
class DiscardAdapter:
    """Sent by the router when the shards no longer hold it. It has no answer."""

    name: str
    memory: int


@dataclass(frozen=True)
class Speculation:
    tokens: int  # The most draft tokens for one sequence in a step.
    draft_model: str = ""  # Without one, they come from the sequence's own n-grams.
    draft_cost: float = 0  # The time of its step, over that of the served model's.
    draft_context: int = 0
    draft_shape: str = ""  # A digest of its architecture, which every host must share.
    cheap_rows: int = 16  # Computing this many takes about as long as reading the weights once.
    timed: bool = False  # Whether that is only a first guess, which the times of steps replace.


@dataclass(frozen=True)
class Deployment:
    """Sent when the model's files are checked. The shards may still be loading."""

    model_id: str  # As at the start, since callers know the model by it.
    source: str
    commit: str
    shape: str  # A digest of its architecture. An adapter fits every model that has the same.
    model_type: str
    dtype: str
    device: str
    shards: int
    backend: str
    kernel_path: str
    shared_memory: bool
    fingerprint: str
    version: str
    limits: Limits
    text: TextSetup
    cache_groups: tuple[CacheGroup, ...] = ONE_GROUP
    window: int | None = None  # No layer sees more tokens than this.
    adapters: tuple[Adapter, ...] = ()
    runtime_adapters: bool = False
    quantization: str = ""
    kv_cache_dtype: str = ""
    doubling_depth: int = 0  # A prompt's token this far in counts twice against the step's budget. 0: none does.
    speculation: Speculation | None = None
    served_names: tuple[str, ...] = ()
    steps_in_flight: int = 1
    graph_rows: tuple[int, ...] = ()
    work_per_token: int = 1  # Multiply-adds, against which an image tower's work is counted.
    image_hosts: tuple[str, ...] = ()

    @property
    def names(self) -> tuple[str, ...]:
        """Replies carry the first."""
        return tuple(dict.fromkeys((*self.served_names, self.model_id)))

    @property
    def fallback(self) -> bool:
        return self.backend == "transformers"

    @property
    def paged(self) -> bool:
        """Whether prompts can be computed in chunks, and share their blocks."""
        return not (self.fallback or (self.text.pooling and self.text.pooling.reads_whole))


@dataclass(frozen=True)
class Serving:
    """The router's answer to `Deployment`, once it is ready."""
