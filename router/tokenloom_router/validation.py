"""The one place where requests are checked and their defaults resolved."""

import math
import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from tokenloom_common.config import Limits, TextSetup
from tokenloom_common.decoding import Decoding, Sampling
from tokenloom_common.errors import FatalError
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.prompts import Prompts, truncated
from tokenloom_router.request import LoadedAdapter, RawRequest, Request

Number = TypeVar("Number", int, float)

MAX_STOPS = 64
MAX_BAD_WORDS = 256
MAX_BAD_WORD_TOKENS = 4096
MAX_PHRASE_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20


def _number(
    field: str, value: Number | None, default: Number, low: float, high: float = math.inf, why: str = ""
) -> Number:
    if value is None:
        return default
    if not low <= value <= high or value == math.inf:  # NaN fails every comparison.
        allowed = f"a finite number from {low} up" if high == math.inf else f"from {low} to {high}"
        raise InvalidArgumentError(field, f"must be {allowed}{why}, but is {value}")
    return value


def _at_most(field: str, items: Collection[object], limit: int) -> None:
    if len(items) > limit:
        raise InvalidArgumentError(field, f"may have at most {limit} entries, but has {len(items)}")


def _phrases(field: str, phrases: Sequence[str], limit: int) -> tuple[str, ...]:
    _at_most(field, phrases, limit)
    for phrase in phrases:
        _number(field, len(phrase), 0, 1, MAX_PHRASE_CHARACTERS, " characters long")
    return tuple(phrases)


class Validator:
    def __init__(self, text: TextSetup, limits: Limits, prompts: Prompts) -> None:
        self._text = text
        self._limits = limits
        self._prompts = prompts
        try:
            defaults: dict[str, Any] = dict(text.sampling_defaults)
            self.validate(RawRequest(prompt=[0], **defaults))
        except InvalidArgumentError as error:
            source = "--default-stop" if error.field == "stop" else f"{error.field} in generation_config.json"
            raise FatalError(f"{source} {error.problem}") from None

    def choices(self, raw: RawRequest) -> int:
        """Known before the rest is checked, so that a full queue refuses without tokenizing."""
        return _number("n", raw.n, 1, 1, self._limits.max_concurrent_requests)

    def token_ids(self, field: str, ids: Collection[int]) -> list[int]:
        if ids:
            for extreme in min(ids), max(ids):
                _number(field, extreme, 0, 0, self._text.vocab_size - 1, " (a token id)")
        return list(ids)

    def validate(self, raw: RawRequest, adapter: LoadedAdapter | None = None) -> Request:
        total = self._limits.max_total_tokens
        _number("max_new_tokens", raw.max_new_tokens, 0, 0, self._limits.max_output_tokens)
        _at_most("stop_token_ids", raw.stop_token_ids, MAX_STOP_TOKEN_IDS)
        stop_token_ids = frozenset(self.token_ids("stop_token_ids", raw.stop_token_ids))
        eos_token_ids = frozenset(() if raw.ignore_eos else self._text.eos_token_ids)
        stop = _phrases("stop", raw.stop or self._text.default_stop, MAX_STOPS)
        top_logprobs = _number("top_logprobs", raw.top_logprobs, 0, 0, MAX_TOP_LOGPROBS)
        decoding = Decoding(
            sampling=self._sampling(raw),
            # A seed of ours has 53 bits, so that it survives a trip through JSON.
            seed=_number("seed", raw.seed, secrets.randbits(53), 0, 2**64 - 1),
            end_ids=sorted(eos_token_ids | stop_token_ids),
            bad_words=self._bad_words(raw.bad_words),
            logprobs=top_logprobs > 0 if raw.logprobs is None else raw.logprobs,
            top_logprobs=top_logprobs,
            skip_special_tokens=raw.skip_special_tokens is not False,
        )

        # Last, because it is the only costly check.
        prompt = self._prompt(raw, adapter.files.virtual_tokens if adapter else 0)
        if raw.prompt_logprobs:
            self._check_scorable(prompt)
        room = min(total - len(prompt), self._limits.max_output_tokens)
        why = f" (the prompt takes {len(prompt)} of {total} tokens)"
        max_new_tokens = _number("max_new_tokens", raw.max_new_tokens, room, 0, room, why)
        min_new_tokens = _number("min_new_tokens", raw.min_new_tokens, 0, 0, max_new_tokens)
        return Request(
            prompt=list(self._text.decoder_start) or prompt,
            source=prompt if self._text.decoder_start else [],
            adapter=adapter,
            max_new_tokens=max_new_tokens,
            decoding=replace(decoding, min_new_tokens=min_new_tokens),
            n=self.choices(raw),
            eos_token_ids=eos_token_ids,
            stop_token_ids=stop_token_ids,
            stop=stop,
            include_stop=bool(raw.include_stop),
            prompt_logprobs=bool(raw.prompt_logprobs),
            tokens_per_message=_number("tokens_per_message", raw.tokens_per_message, 1, 1),
        )

    def _sampling(self, raw: RawRequest) -> Sampling:
        defaults = self._text.sampling_defaults

        def resolve(field: str, neutral: float, low: float, high: float = math.inf) -> float:
            return _number(field, getattr(raw, field), defaults.get(field, neutral), low, high)

        _at_most("logit_bias", raw.logit_bias, MAX_LOGIT_BIASES)
        biased = sorted(self.token_ids("logit_bias", raw.logit_bias))
        sampling = Sampling(
            logit_bias=[(id, _number("logit_bias", raw.logit_bias[id], 0.0, -100, 100)) for id in biased],
            repetition_penalty=resolve("repetition_penalty", 1, 0.01, 100),
            frequency_penalty=resolve("frequency_penalty", 0, -2, 2),
            presence_penalty=resolve("presence_penalty", 0, -2, 2),
            temperature=resolve("temperature", 1, 0),
            top_k=int(min(resolve("top_k", 0, 0), self._text.vocab_size)),
            top_p=resolve("top_p", 1, 0, 1),
            min_p=resolve("min_p", 0, 0, 1),
            typical_p=resolve("typical_p", 1, 0, 1),
        )
        asked = any(value is not None for value in (raw.temperature, raw.top_k, raw.top_p, raw.min_p, raw.typical_p))
        sampled = (asked or defaults.get("do_sample")) if raw.do_sample is None else raw.do_sample
        # A filter that leaves one token is greedy. Saying so settles ties in the same way.
        greedy = not sampled or sampling.top_p == 0 or sampling.top_k == 1
        return replace(sampling, temperature=0) if greedy else sampling

    def _bad_words(self, words: Sequence[str]) -> list[list[int]]:
        spellings = {
            tuple(self._prompts.encode(space + word.lstrip(" ")))
            for word in _phrases("bad_words", words, MAX_BAD_WORDS)
            for space in ("", " ")
        }
        _number("bad_words", sum(map(len, spellings)), 0, 0, MAX_BAD_WORD_TOKENS, " tokens long in all its spellings")
        return [self.token_ids("bad_words", ids) for ids in sorted(spellings) if ids]

    def _check_scorable(self, prompt: list[int]) -> None:
        if self._text.decoder_start:
            raise InvalidArgumentError("prompt_logprobs", "cannot cover the prompt: an encoder gives it no logprobs")
        if len(prompt) > (limit := self._limits.max_prompt_logprobs_tokens):
            problem = f"can cover a prompt of at most {limit} tokens in the fallback, but it has {len(prompt)}"
            raise InvalidArgumentError("prompt_logprobs", problem)

    def _prompt(self, raw: RawRequest, virtual: int) -> list[int]:
        """It begins with a place for each of the adapter's virtual tokens."""
        longest = self._limits.max_input_tokens - virtual
        is_text = isinstance(raw.prompt, str)
        field = "prompt" if is_text else "prompt_token_ids"
        add_special_tokens = is_text and raw.add_special_tokens is not False
        added = self._prompts.added_count if add_special_tokens else 0
        fitting = min(longest, self._limits.max_total_tokens - virtual - (raw.max_new_tokens or 0))
        length = _number("truncate", raw.truncate, fitting, max(1, added), longest)

        ids = self._prompts.encode(raw.prompt) if isinstance(raw.prompt, str) else list(raw.prompt)
        if raw.truncate is not None or raw.truncation_side:
            ids = truncated(ids, max(0, length - added), raw.truncation_side or "left")
        if add_special_tokens:
            ids = self._prompts.with_special_tokens(ids)
        if len(ids) > longest:
            beside = f" beside the adapter's {virtual}" if virtual else ""
            problem = f"may have at most {longest} tokens{beside}, but has {len(ids)}"
            raise InvalidArgumentError(field, f"{problem}; shorten it, or ask for truncation")
        if ids or virtual:
            return [0] * virtual + self.token_ids(field, ids)  # A tokenizer may know tokens that its model does not.
        if self._text.bos_token_id is None:
            raise InvalidArgumentError(field, "must have a token, since this model has no beginning-of-text token")
        return [self._text.bos_token_id]
