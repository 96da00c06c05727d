"""How a sequence's tokens are chosen and reported. The router validates it, and rank 0 applies it."""

import json
import math
from dataclasses import dataclass, field, fields
from typing import Any, NamedTuple, Self


class SamplingOption(NamedTuple):
    """A number that a request may set, under the same name in the proto and in OpenAI's routes."""

    neutral: float  # The value that changes nothing, which a request gets when it sets none.
    low: float
    high: float = math.inf
    kind: type = float
    implies_sampling: bool = False  # Whether setting it turns `do_sample` on.
    from_checkpoint: bool = True  # Whether generation_config.json may give its default.


def _option(neutral: float, *bounds: float, **traits: Any) -> Any:
    return field(default=neutral, metadata={"option": SamplingOption(neutral, *bounds, **traits)})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Sampling:
    """Applied in this order: bias, penalties, temperature, then the filters as listed.

    Validation and the protocols read their options from here.
    """

    logit_bias: list[tuple[int, float]] = field(default_factory=list)
    repetition_penalty: float = _option(1, 0.01, 100)
    frequency_penalty: float = _option(0, -2, 2, from_checkpoint=False)
    presence_penalty: float = _option(0, -2, 2, from_checkpoint=False)
    temperature: float = _option(1, 0, implies_sampling=True)  # 0 is greedy.
    top_k: int = _option(0, 0, kind=int, implies_sampling=True)
    top_p: float = _option(1, 0, 1, implies_sampling=True)
    min_p: float = _option(0, 0, 1, implies_sampling=True)
    typical_p: float = _option(1, 0, 1, implies_sampling=True)

    @property
    def penalized(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.frequency_penalty or self.presence_penalty)


SAMPLING_OPTIONS: dict[str, SamplingOption] = {
    one.name: one.metadata["option"] for one in fields(Sampling) if one.metadata
}
GREEDY = Sampling(temperature=0)


@dataclass(frozen=True)
class Decoding:
    sampling: Sampling = GREEDY
    seed: int = 0
    min_new_tokens: int = 0
    end_ids: list[int] = field(default_factory=list)  # Banned until there are `min_new_tokens`.
    bad_words: list[list[int]] = field(default_factory=list)
    no_repeat_ngram_size: int = 0
    logprobs: bool = False
    top_logprobs: int = 0
    adjusted_top: bool = False  # Whether those are ranked and lowered by the bias, the penalties and the bans.
    skip_special_tokens: bool = True
    new_text: bool = False  # The output does not continue the prompt's text: it is a reply to it.

    def to_json(self) -> bytes:
        return json.dumps(self, default=vars).encode()

    @classmethod
    def from_json(cls, data: bytes) -> Self:
        values = json.loads(data)
        return cls(**values | {"sampling": Sampling(**values["sampling"])})
