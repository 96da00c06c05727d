"""Turns any kind of prompt into token ids that fit the limits."""

from tokenloom_common.config import Limits, TextSetup
from tokenloom_router import checks
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.inputs.chat import Conversations
from tokenloom_router.inputs.infill import Infiller
from tokenloom_router.inputs.tokenizing import Prompts
from tokenloom_router.request import Chat, Infill, RawRequest
from tokenloom_router.tools.offer import Offer

# A chat or an infill that is cut leaves this much for a reply of no stated length, or a quarter of a small context.
_REPLY_TOKENS = 256


def field_of(raw: RawRequest) -> str:
    return {str: "prompt", Chat: "chat.messages", Infill: "infill"}.get(type(raw.prompt), "prompt_token_ids")


class Fitter:
    def __init__(self, text: TextSetup, limits: Limits, prompts: Prompts) -> None:
        self._limits = limits
        self._prompts = prompts
        self._conversations = Conversations(text.chat_template, prompts) if text.chat_template else None
        self.infiller = Infiller(prompts)

    @property
    def conversations(self) -> Conversations:
        if self._conversations is None:
            problem = "need a chat template, and this model has none; start the server with --chat-template"
            raise InvalidArgumentError("chat.messages", problem)
        return self._conversations

    def fit(self, raw: RawRequest, offer: Offer | None, virtual: int) -> list[int]:
        """`virtual` counts the places that an adapter's virtual tokens take."""
        longest, total = self._limits.max_input_tokens - virtual, self._limits.max_total_tokens - virtual
        if isinstance(raw.prompt, Chat):
            add_special_tokens = bool(raw.add_special_tokens)
        else:
            add_special_tokens = isinstance(raw.prompt, str | Infill) and raw.add_special_tokens is not False
        added = self._prompts.added_count if add_special_tokens else 0
        fitting = min(longest, total - (raw.max_new_tokens or 0))
        length = target = checks.number("truncate", raw.truncate, fitting, max(1, added), longest)
        if raw.truncate is None and raw.max_new_tokens is None:
            target = min(length, total - min(_REPLY_TOKENS, total // 4))

        ids = self._cut(raw, offer, max(0, length - added), max(0, target - added))
        if add_special_tokens:
            ids = self._prompts.with_special_tokens(ids)
        if len(ids) > (limit := raw.truncate or longest):
            beside = f" beside the adapter's {virtual}" if virtual else ""
            cut = raw.truncate or raw.truncation_side
            remedy = " when it is cut as far as it can be" if cut else "; shorten it, or ask for truncation"
            raise InvalidArgumentError(
                field_of(raw), f"may have at most {limit} tokens{beside}, but has {len(ids)}{remedy}"
            )
        return ids

    def _cut(self, raw: RawRequest, offer: Offer | None, length: int, target: int) -> list[int]:
        asked = raw.truncate is not None or raw.truncation_side
        match raw.prompt:
            case Chat() if raw.truncation_side == "right":
                raise InvalidArgumentError("truncation_side", "must be left for a chat, which loses its oldest turns")
            case Chat() as chat:
                return self.conversations.encode(chat, offer, target if asked else None)
            case Infill() as infill:
                ids = self.infiller.encode(infill)
            case str() as text:
                ids = self._prompts.encode(text)
            case given:
                ids = list(given)
        if len(ids) > length and self.infiller.has_markers(ids):
            return self.infiller.cut(ids, target)
        if not asked:
            return ids
        return ids[:length] if raw.truncation_side == "right" else ids[max(0, len(ids) - length) :]
