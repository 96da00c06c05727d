"""The body of OpenAI's POST /v1/completions."""

from typing import Annotated, Any, Self

from pydantic import AfterValidator, BaseModel, ConfigDict, Field, StrictInt, ValidationError

from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.request import RawRequest

# Where this protocol's name for a field differs from ours. The extensions have vLLM's names.
FIELD_NAMES = {
    "prompt_token_ids": "prompt",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "top_logprobs": "logprobs",
    "prompt_logprobs": "echo",
    "truncate": "truncate_prompt_tokens",
    "include_stop": "include_stop_str_in_output",
}
_SHAPES = {
    "prompt": "must be a Unicode string, a list of token ids, or a list of either",
    "stop": "must be a Unicode string or a list of them",
}


def _encodable(text: str) -> str:
    text.encode()  # JSON can spell half of a surrogate pair, which is not text.
    return text


Text = Annotated[str, AfterValidator(_encodable)]
# Each stops at its first bad entry, so a long list of the wrong kind costs one error, not one for each entry.
Texts = Annotated[list[Text], Field(fail_fast=True)]
Ids = Annotated[list[StrictInt], Field(fail_fast=True)]


class StreamOptions(BaseModel):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class CompletionRequest(BaseModel):
    model_config = ConfigDict(extra="forbid")

    model: str = ""
    prompt: Text | Ids | Texts | Annotated[list[Ids], Field(fail_fast=True)] = Field("", union_mode="left_to_right")
    max_tokens: int = 16
    n: int = 1
    best_of: int | None = None
    echo: bool = False
    logprobs: int | None = None
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    stop: Text | Texts = []
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    temperature: float | None = None
    top_p: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    user: str = ""

    top_k: int | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repetition_penalty: float | None = None
    min_tokens: int | None = None
    stop_token_ids: Ids = []
    bad_words: Texts = []
    ignore_eos: bool | None = None
    include_stop_str_in_output: bool | None = None
    truncate_prompt_tokens: int | None = None
    add_special_tokens: bool | None = None
    skip_special_tokens: bool | None = None

    @classmethod
    def parse(cls, body: Any) -> Self:
        if not isinstance(body, dict):
            raise InvalidArgumentError("body", "must be a JSON object")
        # Clients send null for what they leave unset, also for fields that do not exist here.
        fields = {name: value for name, value in body.items() if value is not None}
        if (unknown := next((name for name in fields if name not in cls.model_fields), None)) is not None:
            hint = f"; here it is called {FIELD_NAMES[unknown]}" if unknown in FIELD_NAMES else ""
            raise InvalidArgumentError(ascii(unknown[:100])[1:-1], f"is not a supported parameter{hint}")
        try:
            request = cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_input=False)[0]
            field = str(first["loc"][0])
            raise InvalidArgumentError(field, _SHAPES.get(field, f"is invalid: {first['msg']}")) from None
        if request.best_of not in (None, request.n):
            raise InvalidArgumentError("best_of", "is supported only when it equals n")
        return request

    def prompts(self) -> list[Any]:
        many = isinstance(self.prompt, list) and self.prompt and not isinstance(self.prompt[0], int)
        return list(self.prompt) if many else [self.prompt]

    def raw_request(self, prompt: str | list[int]) -> RawRequest:
        return RawRequest(
            model=self.model,
            prompt=prompt,
            add_special_tokens=self.add_special_tokens,
            truncate=self.truncate_prompt_tokens,
            max_new_tokens=self.max_tokens,
            min_new_tokens=self.min_tokens,
            n=self.n,
            do_sample=True,  # This protocol samples unless the temperature is 0.
            temperature=self.temperature,
            top_k=0 if self.top_k == -1 else self.top_k,
            top_p=self.top_p,
            min_p=self.min_p,
            typical_p=self.typical_p,
            # This protocol's seeds are signed.
            seed=self.seed % 2**64 if self.seed is not None and -(2**63) <= self.seed < 0 else self.seed,
            repetition_penalty=self.repetition_penalty,
            frequency_penalty=self.frequency_penalty,
            presence_penalty=self.presence_penalty,
            logit_bias=self.logit_bias,
            bad_words=self.bad_words,
            stop=[self.stop] if self.stop and isinstance(self.stop, str) else self.stop,
            stop_token_ids=self.stop_token_ids,
            include_stop=self.include_stop_str_in_output,
            ignore_eos=self.ignore_eos,
            skip_special_tokens=self.skip_special_tokens,
            logprobs=self.logprobs is not None,
            top_logprobs=self.logprobs,
            prompt_logprobs=self.echo and self.logprobs is not None,
        )
