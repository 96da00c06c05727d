"""The shapes of TGI's replies."""

from typing import Literal, NotRequired

from typing_extensions import TypedDict

FinishReason = Literal["length", "eos_token", "stop_sequence"]


class PrefillToken(TypedDict):
    id: int
    text: str
    logprob: float | None


class Token(PrefillToken):
    special: bool


class Ending(TypedDict):
    finish_reason: FinishReason
    generated_tokens: int
    seed: int | None
    prompt_truncated: NotRequired[Literal[True]]


class SequenceDetails(Ending):
    prefill: list[PrefillToken]
    tokens: list[Token]
    top_tokens: NotRequired[list[list[Token]]]


class BestOfSequence(SequenceDetails):
    generated_text: str


class Details(SequenceDetails):
    best_of_sequences: NotRequired[list[BestOfSequence]]


class Generated(TypedDict):
    generated_text: str
    details: NotRequired[Details]


class StreamDetails(Ending):
    input_length: int


class StreamEvent(TypedDict):
    index: int
    token: Token
    top_tokens: NotRequired[list[Token]]
    generated_text: str | None
    details: StreamDetails | None


class PlacedToken(TypedDict):
    id: int
    text: str
    start: int
    stop: int


class Info(TypedDict):
    model_id: str
    model_sha: str | None
    fingerprint: str
    model_pipeline_tag: str
    max_concurrent_requests: int
    max_best_of: int
    max_stop_sequences: int
    max_input_tokens: int
    max_total_tokens: int
    validation_workers: int
    max_client_batch_size: int
    router: str
    version: str
    sha: str | None
    docker_label: str | None


class TGIError(TypedDict):
    error: str
    error_type: str
