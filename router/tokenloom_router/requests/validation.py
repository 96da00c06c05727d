"""The one place where requests are checked and their defaults resolved."""

import secrets
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from tokenloom_common.config import DEFAULT_TENANT, Limits, TextSetup
from tokenloom_common.decoding import SAMPLING_OPTIONS, Decoding, Sampling
from tokenloom_common.errors import FatalError
from tokenloom_router.errors import ContextOverflowError, InvalidArgumentError
from tokenloom_router.requests import beams, replies
from tokenloom_router.requests.checks import at_most, number
from tokenloom_router.requests.grammars import rules
from tokenloom_router.requests.images.tiles import place
from tokenloom_router.requests.prompts.chat import Conversations, check_counts
from tokenloom_router.requests.prompts.fitting import Fitter, field_of
from tokenloom_router.requests.prompts.tokenizing import Prompts
from tokenloom_router.requests.request import OWN_SEEDS, Chat, Infill, LoadedAdapter, RawRequest, Request
from tokenloom_router.requests.tools.offer import check_tools
from tokenloom_router.syntax.dialect import Dialect

MAX_STOPS = 64
MAX_BAD_WORDS = 256
MAX_BAD_WORD_TOKENS = 4096
MAX_PHRASE_CHARACTERS = 256
MAX_STOP_TOKEN_IDS = 256
MAX_LOGIT_BIASES = 1024
MAX_TOP_LOGPROBS = 20
MAX_NGRAM_SIZE = 64
MAX_SALT_CHARACTERS = 1024


def _phrases(field: str, phrases: Sequence[str], limit: int) -> tuple[str, ...]:
    at_most(field, phrases, limit)
    for phrase in phrases:
        number(field, len(phrase), 0, 1, MAX_PHRASE_CHARACTERS, " characters long")
    return tuple(phrases)


class Rendered(NamedTuple):
    text: str
    token_ids: list[int]
    template_time: int | None


class Validator:
    def __init__(self, text: TextSetup, limits: Limits, prompts: Prompts) -> None:
        self._text = text
        self._limits = limits
        self._prompts = prompts
        self._fitter = Fitter(text, limits, prompts)
        self.can_infill = self._fitter.infiller.available
        try:
            self.validate(RawRequest(prompt=[0], sampling=text.sampling_defaults))
        except InvalidArgumentError as error:
            source = "--default-stop" if error.field == "stop" else f"{error.field} in generation_config.json"
            raise FatalError(f"{source} {error.problem}") from None

    def queue_slots(self, raw: RawRequest) -> int:
        """Known before the rest is checked, so that a full queue refuses without tokenizing."""
        search = beams.resolve(raw, self._text, self._limits)
        return max(self._choices(raw), search.width if search else 1)

    def _choices(self, raw: RawRequest) -> int:
        return number("n", raw.n, 1, 1, self._limits.max_concurrent_requests)

    def token_ids(self, field: str, ids: Collection[int]) -> list[int]:
        if ids:
            for extreme in min(ids), max(ids):
                number(field, extreme, 0, 0, self._text.vocab_size - 1, " (a token id)")
        return list(ids)

    def validate(self, raw: RawRequest, adapter: LoadedAdapter | None = None, tenant: str = DEFAULT_TENANT) -> Request:
        # Otherwise it is checked once the prompt's length is known. A cut for so long a reply would leave no prompt.
        if (raw.max_new_tokens or 0) < 0 or (raw.truncation_side and not isinstance(raw.prompt, Infill)):
            self._reply_limit(raw.max_new_tokens, self._limits.max_output_tokens)
        number("cache_salt", len(raw.cache_salt), 0, 0, MAX_SALT_CHARACTERS, " characters long")
        at_most("stop_token_ids", raw.stop_token_ids, MAX_STOP_TOKEN_IDS)
        stop_token_ids = frozenset(self.token_ids("stop_token_ids", raw.stop_token_ids))
        middle_ends = self._fitter.infiller.end_ids if isinstance(raw.prompt, Infill) else ()
        ends = [id for id in (*self._text.eos_token_ids, *middle_ends) if id < self._text.vocab_size]
        eos_token_ids = frozenset(() if raw.ignore_eos else ends)
        if isinstance(raw.prompt, Chat):
            check_counts(raw.prompt)
        rules.check_size(raw)
        text_rule, offer = rules.text_rule(raw), check_tools(raw.prompt) if isinstance(raw.prompt, Chat) else None
        held = text_rule or (offer and offer.required)
        stop = _phrases("stop", raw.stop or (() if held else self._text.default_stop), MAX_STOPS)
        top_logprobs = number("top_logprobs", raw.top_logprobs, 0, 0, MAX_TOP_LOGPROBS)
        if top_logprobs and raw.logprobs is False:
            raise InvalidArgumentError("top_logprobs", "must be 0 when logprobs is false")
        search = beams.resolve(raw, self._text, self._limits)
        repeats = 0 if text_rule or offer else self._text.search_defaults.get("no_repeat_ngram_size", 0)
        decoding = Decoding(
            sampling=self._sampling(replace(raw, do_sample=False) if search else raw),
            no_repeat_ngram_size=number(
                "no_repeat_ngram_size", raw.no_repeat_ngram_size, int(repeats), 0, MAX_NGRAM_SIZE
            ),
            seed=number("seed", raw.seed, secrets.randbelow(OWN_SEEDS), 0, 2**64 - 1),
            end_ids=sorted(eos_token_ids | stop_token_ids),
            bad_words=self._bad_words(raw.bad_words),
            logprobs=top_logprobs > 0 if raw.logprobs is None else raw.logprobs,
            top_logprobs=top_logprobs,
            skip_special_tokens=raw.skip_special_tokens is not False,
            # Under a grammar the text is exactly what the grammar allows, so no space may be taken from it.
            new_text=isinstance(raw.prompt, Chat) and not (raw.prompt.continue_final_message or held),
        )

        # Last, because it is the only costly check.
        virtual = adapter.contents.virtual_tokens if adapter else 0
        fitted = self._fitter.fit(raw, offer, virtual)
        prompt = self._prompt(field_of(raw), fitted.ids, virtual)
        if raw.prompt_logprobs:
            self._check_scorable(prompt)
        room = min(self._limits.max_total_tokens - len(prompt), self._limits.max_output_tokens)
        if search:
            beams.check_size(search, len(prompt))
            raw = beams.with_lengths(raw, self._text.search_defaults, room)
        asked = (
            min(raw.max_new_tokens, room)
            if (fitted.infill or raw.lowers_reply_limit) and raw.max_new_tokens
            else raw.max_new_tokens
        )
        max_new_tokens = self._reply_limit(asked, room, f" (the prompt takes {len(prompt)} tokens)")
        min_new_tokens = number("min_new_tokens", raw.min_new_tokens, 0, 0, max_new_tokens)
        request = Request(
            prompt=list(self._text.decoder_start) or prompt,
            source=prompt if self._text.decoder_start else [],
            adapter=adapter,
            max_new_tokens=max_new_tokens,
            decoding=replace(decoding, min_new_tokens=min_new_tokens),
            n=self._choices(raw),
            beams=search,
            eos_token_ids=eos_token_ids,
            stop_token_ids=stop_token_ids,
            stop=stop,
            include_stop=bool(raw.include_stop),
            prompt_logprobs=bool(raw.prompt_logprobs) and not raw.resume,
            tokens_per_message=number("tokens_per_message", raw.tokens_per_message, 1, 1),
            paced=raw.tokens_per_message is None,
            tenant=tenant,
            priority=number("priority", raw.priority, 0, -(2**31), 2**31 - 1),
            cache_salt=raw.cache_salt,
            truncated=fitted.truncated,
            template_time=fitted.chat.time if fitted.chat else None,
        )
        if fitted.chat and fitted.chat.images and self._text.images:
            request = replace(request, images=place(fitted.chat.images, prompt, self._text.images.token))
        request, vocabulary = self._resumed(request, raw), self._prompts.vocabulary
        if not (isinstance(raw.prompt, Chat) and fitted.chat):
            return replies.of_text(request, text_rule, vocabulary)
        conversations = self._fitter.conversations
        cap = replies.thinking_cap(raw.prompt.max_reasoning_tokens, conversations, self._text.vocab_size, bool(search))
        return replies.of_chat(request, text_rule, offer, conversations, fitted.chat, cap, vocabulary)

    @property
    def dialect(self) -> Dialect | None:
        """It is learnt at the first use."""
        return self._fitter.conversations.dialect if self._text.chat_template and not self._text.pooling else None

    @property
    def conversations(self) -> Conversations:
        return self._fitter.conversations

    def render(self, chat: Chat) -> Rendered:
        """The prompt, even if it is longer than the context."""
        check_counts(chat)
        conversations, limit = self._fitter.conversations, self._limits.max_tokenize_length
        if not (encoded := conversations.encode(chat, check_tools(chat), limit, None)):
            raise InvalidArgumentError("chat.messages", f"may render to at most {limit} tokens")
        return Rendered(conversations.unescaped(encoded), encoded.ids, encoded.time)

    def _reply_limit(self, asked: int | None, room: int, why: str = "") -> int:
        if asked is not None and asked > room:
            problem = f"must be from 0 to {room}{why}, but is {asked}"
            raise ContextOverflowError.of("max_new_tokens", problem, self._limits.max_total_tokens)
        return number("max_new_tokens", asked, room, 0, room)

    def _resumed(self, request: Request, raw: RawRequest) -> Request:
        if raw.resume is None:
            return request
        at_most("resume", raw.resume.choices, request.n)
        for ids in raw.resume.choices:
            number("resume", len(ids), 0, 0, request.max_new_tokens, " tokens long in each choice")
        if raw.seed is None and request.decoding.sampling.temperature:
            raise InvalidArgumentError("seed", "must be set to resume a sampled reply; its first message has it")
        resumed = [self.token_ids("resume", ids) for ids in raw.resume.choices]
        return replace(request, resumed=resumed, resumed_fingerprint=raw.resume.fingerprint)

    def _sampling(self, raw: RawRequest) -> Sampling:
        defaults, values = self._text.sampling_defaults, dict[str, Any]()
        at_most("logit_bias", raw.logit_bias, MAX_LOGIT_BIASES)
        biased = sorted(self.token_ids("logit_bias", raw.logit_bias))
        values["logit_bias"] = [(id, number("logit_bias", raw.logit_bias[id], 0.0, -100, 100)) for id in biased]
        asked = False
        for name, option in SAMPLING_OPTIONS.items():
            given = raw.sampling.get(name)
            values[name] = option.kind(number(name, given, defaults.get(name, option.neutral), option.low, option.high))
            asked |= option.implies_sampling and given is not None
        sampling = Sampling(**values)
        sampling = replace(sampling, top_k=min(sampling.top_k, self._text.vocab_size))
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
        number("bad_words", sum(map(len, spellings)), 0, 0, MAX_BAD_WORD_TOKENS, " tokens long in all its spellings")
        return [self.token_ids("bad_words", ids) for ids in sorted(spellings) if ids]

    def _check_scorable(self, prompt: list[int]) -> None:
        if self._text.decoder_start:
            raise InvalidArgumentError("prompt_logprobs", "cannot cover the prompt: an encoder gives it no logprobs")
        if len(prompt) > (limit := self._limits.max_prompt_logprobs_tokens):
            problem = f"can cover a prompt of at most {limit} tokens in the fallback, but it has {len(prompt)}"
            raise InvalidArgumentError("prompt_logprobs", problem)

    def _prompt(self, field: str, ids: list[int], virtual: int) -> list[int]:
        """It begins with a placeholder for each of the adapter's virtual tokens."""
        if ids or virtual:
            return [0] * virtual + self.token_ids(field, ids)  # A tokenizer may know tokens that its model does not.
        if self._text.bos_token_id is None:
            raise InvalidArgumentError(field, "must have a token, since this model has no beginning-of-text token")
        return [self._text.bos_token_id]
