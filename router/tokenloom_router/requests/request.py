"""A request as a caller asked for it, and as the engine runs it."""

import hashlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Literal

from tokenloom_common.config import DEFAULT_TENANT, Adapter
from tokenloom_common.decoding import Decoding
from tokenloom_common.detokenizer import Detokenizer, Vocabulary
from tokenloom_router.requests.grammars.matcher import Grammar, GrammarSource
from tokenloom_router.requests.images.tiles import PlacedImage, Tile
from tokenloom_router.syntax.parts import Reader
from tokenloom_router.syntax.spelling import ToolCall

OWN_SEEDS = 1 << 53  # The server draws seeds below this, so that they survive a trip through JSON.


@dataclass(frozen=True)
class Image:
    source: bytes | str  # A file's bytes, or a URL.
    offset: int = 0  # In its message's content.


@dataclass(frozen=True)
class Message:
    role: str
    content: str = ""
    name: str = ""
    tool_calls: Sequence[ToolCall] = ()
    tool_call_id: str = ""
    reasoning: str = ""
    images: Sequence[Image] = ()

    def with_parts(self, parts: Iterable[str | Image]) -> "Message":
        """As its content. Two texts in a row get a newline between them."""
        texts, images, length, after_text = list[str](), list[Image](), 0, False
        for part in parts:
            if isinstance(part, str):
                texts.append(f"\n{part}" if after_text else part)
                length += len(texts[-1])
            else:
                images.append(Image(part.source, length))
            after_text = isinstance(part, str)
        return replace(self, content="".join(texts), images=images)


@dataclass(frozen=True)
class Tool:
    name: str
    description: str = ""
    parameters: str = ""
    strict: bool = False


@dataclass(frozen=True)
class Chat:
    messages: Sequence[Message]
    last_turns: int | None = None
    tools: Sequence[Tool] = ()
    tool_choice: Literal["auto", "none", "required"] | None = None
    tool_name: str = ""
    parallel_tool_calls: bool | None = None
    continue_final_message: bool | None = None
    template_variables: str = ""
    template_time: int | None = None
    thinking: bool | None = None
    reasoning_effort: str = ""
    max_reasoning_tokens: int | None = None
    documents: Sequence[str] = ()

    @property
    def size(self) -> int:
        texts = [self.template_variables, *self.documents, *(tool.description + tool.parameters for tool in self.tools)]
        for message in self.messages:
            texts += [message.content, message.reasoning, message.name, message.tool_call_id]
            texts += (call.id + call.name + call.arguments for call in message.tool_calls)
        return sum(map(len, texts)) + 32 * (len(self.messages) + len(self.documents) + len(self.tools))


@dataclass(frozen=True)
class Infill:
    prefix: str
    suffix: str


@dataclass(frozen=True)
class Resume:
    choices: Sequence[Sequence[int]]
    fingerprint: str
    same_fingerprint: bool = False


@dataclass(frozen=True)
class RawRequest:
    """What a protocol adapter builds. None means unset; the public proto documents the fields."""

    model: str = ""
    prompt: str | Sequence[int] | Chat | Infill = ""
    add_special_tokens: bool | None = None
    truncate: int | None = None
    truncation_side: Literal["left", "right"] | None = None
    max_new_tokens: int | None = None
    lowers_reply_limit: bool = False  # Whether a limit beyond the context's room is lowered, and not refused.
    min_new_tokens: int | None = None
    n: int | None = None
    do_sample: bool | None = None
    sampling: Mapping[str, float | None] = field(default_factory=dict)  # By the names in `SAMPLING_OPTIONS`.
    seed: int | None = None
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    bad_words: Sequence[str] = ()
    no_repeat_ngram_size: int | None = None
    num_beams: int | None = None
    length_penalty: float | None = None
    early_stopping: bool | None = None
    stop: Sequence[str] = ()
    stop_token_ids: Sequence[int] = ()
    include_stop: bool | None = None
    ignore_eos: bool | None = None
    skip_special_tokens: bool | None = None
    logprobs: bool | None = None
    top_logprobs: int | None = None
    prompt_logprobs: bool | None = None
    tokens_per_message: int | None = 1  # None leaves it to the `Pacer`.
    resume: Resume | None = None
    priority: int | None = None
    cache_salt: str = ""
    # At most one of these.
    json_object: bool = False
    json_schema: str | None = None
    regex: str | None = None
    one_of: Sequence[str] | None = None

    @property
    def adds_special_tokens(self) -> bool:
        if isinstance(self.prompt, Chat):  # Its template adds its own.
            return bool(self.add_special_tokens)
        return isinstance(self.prompt, str | Infill) and self.add_special_tokens is not False

    @property
    def asks_for_cut(self) -> bool:
        return self.truncate is not None or self.truncation_side is not None

    @property
    def size(self) -> int:
        """Roughly how many characters its validation reads."""
        texts = [*self.bad_words, self.json_schema or "", self.regex or ""]
        match self.prompt:
            case Chat() as chat:
                length = chat.size + sum(len(image.source) for one in chat.messages for image in one.images)
            case Infill(prefix=prefix, suffix=suffix):
                length = len(prefix) + len(suffix)
            case prompt:
                length = len(prompt)
        length += 8 * sum(map(len, self.resume.choices)) if self.resume else 0
        return length + sum(map(len, texts)) + 32 * len(self.one_of or ())


@dataclass(frozen=True)
class LoadedAdapter:
    id: int  # The shards' name for it. Never used again.
    contents: Adapter


@dataclass(frozen=True)
class Beams:
    width: int
    length_penalty: float
    early_stopping: bool
    forced_tokens: int = 0  # At the prompt's end. They count towards a beam's length, as in transformers.
    last_token: int | None = None  # That a beam must end with if it reaches the limit.


@dataclass(frozen=True)
class ThinkingCap:
    tokens: int
    closer: list[int]  # The tokens that the model is then made to write.
    vocab_size: int


@dataclass(frozen=True)
class Reading:
    """How to take a reply apart into thoughts, text and calls."""

    reader: Callable[[bytes], Reader]  # Given what the calls' ids follow from.
    vocabulary: Vocabulary
    single_call: bool = False  # Whether the first call ends the reply.
    cap: ThinkingCap | None = None


@dataclass(frozen=True)
class Pooled:
    """A text for which the model gives one vector."""

    reads_whole: bool
    second_text: int = 0  # Where it starts, in a pair.
    unpooled: int = 0  # First tokens that do not count.


@dataclass(frozen=True)
class Request:
    """Validated, tokenized and with every default resolved. It could finish alone in an empty pool."""

    prompt: list[int]  # What the decoder starts from.
    max_new_tokens: int
    decoding: Decoding = field(default_factory=Decoding)
    n: int = 1
    beams: Beams | None = None
    eos_token_ids: frozenset[int] = frozenset()  # Empty if they are ignored.
    stop_token_ids: frozenset[int] = frozenset()
    stop: tuple[str, ...] = ()
    include_stop: bool = False
    prompt_logprobs: bool = False
    tokens_per_message: int = 1
    paced: bool = False  # Whether a message may have more, when the router is busy.
    source: list[int] = field(default_factory=list)  # What the encoder reads, if there is one.
    adapter: LoadedAdapter | None = None
    grammar_source: GrammarSource | None = None
    grammar: Grammar | None = None  # Once that is compiled.
    reading: Reading | None = None  # If the reply may hold more than text.
    tenant: str = DEFAULT_TENANT
    priority: int = 0
    resumed: Sequence[list[int]] = ()  # For the first choices, the tokens that the caller already has.
    resumed_fingerprint: str = ""
    cache_salt: str = ""
    truncated: bool = False  # Whether the prompt was cut.
    template_time: int | None = None  # If the chat template reads it.
    images: Sequence[PlacedImage] = ()
    tiles: Sequence[Tile] = ()  # Once those are decoded.
    pooled: Pooled | None = None

    @property
    def virtual_tokens(self) -> int:
        """How many of the first tokens of the source, or else of the prompt, are an adapter's placeholders."""
        return self.adapter.contents.virtual_tokens if self.adapter else 0

    @cached_property
    def input(self) -> list[int]:
        """The tokens that the caller gave."""
        return (self.source or self.prompt)[self.virtual_tokens :]

    @property
    def before_output(self) -> list[int]:
        """The tokens that the output's text follows."""
        return self.prompt if self.source else self.input

    def detokenizer(self, vocabulary: Vocabulary) -> Detokenizer:
        """It gives a choice's tokens the text that the shards give them."""
        return Detokenizer(vocabulary, self.before_output, self.decoding.skip_special_tokens, self.decoding.new_text)

    @cached_property
    def digest(self) -> bytes:
        """Of the input and the seed."""
        return hashlib.sha256(repr((self.input, self.decoding.seed)).encode()).digest()

    @cached_property
    def cache_scope(self) -> bytes:
        """Blocks are shared only within one. A hit is quicker, and would show one tenant what another has sent."""
        scope = self.tenant, self.cache_salt, self.adapter and self.adapter.contents.digest
        return hashlib.sha256(repr(scope).encode()).digest()

    @cached_property
    def decoding_json(self) -> bytes:
        """Sent with every choice's every admission."""
        return self.decoding.to_json()
