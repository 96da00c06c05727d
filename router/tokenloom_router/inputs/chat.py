"""From a conversation to token ids."""

import bisect
import functools
from collections.abc import Sequence

from tokenloom_common.config import ChatTemplate
from tokenloom_router import checks
from tokenloom_router.errors import InvalidArgumentError
from tokenloom_router.inputs.controls import Controls
from tokenloom_router.inputs.template import Json, Template
from tokenloom_router.inputs.tokenizing import Prompts
from tokenloom_router.request import Chat, Message
from tokenloom_router.tools import convention
from tokenloom_router.tools.offer import MAX_TOOLS, Offer

MAX_MESSAGES = MAX_CALLS = 4096
_SYSTEM_ROLES = ("system", "developer")
_ROLES = (*_SYSTEM_ROLES, "user", "assistant", "tool")


def check_counts(chat: Chat) -> None:
    """It only takes lengths, so an adapter may call it on its own message before converting that."""
    if not chat.messages:
        raise InvalidArgumentError("chat.messages", "must have at least one entry")
    checks.at_most("chat.messages", chat.messages, MAX_MESSAGES)
    checks.at_most("chat.tools", chat.tools, MAX_TOOLS)
    calls = sum(len(message.tool_calls) for message in chat.messages)
    if calls > MAX_CALLS:
        raise InvalidArgumentError("chat.messages", f"may hold at most {MAX_CALLS} tool calls, but hold {calls}")


class Conversations:
    def __init__(self, template: ChatTemplate, prompts: Prompts) -> None:
        self._template = Template(template)
        self._prompts = prompts

    @functools.cached_property
    def convention(self) -> convention.Convention:
        return convention.learn(self._template)

    @functools.cached_property
    def _controls(self) -> Controls:
        # Markers such as <tool_response> and <think> are added tokens, but often not special ones.
        return self._prompts.controls(lambda text: text[0] in "<[" and self._template.mentions(text))

    def encode(self, chat: Chat, offer: Offer | None, length: int | None) -> list[int]:
        """With a `length`, it keeps the most turns that fit, and at least one."""
        messages = [self._message(f"chat.messages[{at}]", message) for at, message in enumerate(chat.messages)]
        tools = self._controls.escape(offer.definitions) if offer else None
        variables = checks.json_object("chat.template_variables", chat.template_variables or "{}")
        variables = self._controls.escape(variables)
        # Whatever comes before the first user's message belongs to the first turn.
        starts = [0, *[at for at, message in enumerate(chat.messages) if message.role == "user"][1:]]
        most = min(len(starts), checks.number("chat.last_turns", chat.last_turns, len(starts), 1))
        uses_tools = bool(offer) or any(message.tool_calls or message.role == "tool" for message in chat.messages)
        continuing = bool(chat.continue_final_message)

        @functools.cache
        def last(turns: int) -> list[int]:
            kept = [one for at, one in enumerate(messages) if at >= starts[-turns] or one["role"] in _SYSTEM_ROLES]
            shown = tools
            if uses_tools and not self.convention.native:
                kept, shown = convention.as_plain_messages(kept, tools), None
            text = self._template.render(kept, shown, variables, reply=not continuing, continuing=continuing)
            return self._controls.encode(text)

        if length is None:
            return last(most)
        # Doubling from the newest turn, so that the cost follows what fits, not what was sent.
        fitting = 1
        while fitting < most and len(last(more := min(most, 2 * fitting))) <= length:
            fitting = more
        doubtful = range(fitting + 1, min(most, 2 * fitting))
        return last(fitting + bisect.bisect_right(doubtful, length, key=lambda turns: len(last(turns))))

    def _message(self, field: str, message: Message) -> Json:
        checks.one_of(f"{field}.role", message.role, _ROLES)
        role = "system" if message.role == "developer" and not self._template.mentions("developer") else message.role
        if message.tool_calls and role != "assistant":
            raise InvalidArgumentError(f"{field}.tool_calls", "may only be in an assistant's message")
        details = {"name": message.name, "tool_call_id": message.tool_call_id, "tool_calls": _calls(field, message)}
        # An assistant's message is what we returned, with the model's own unspecial markers, which templates look for.
        content = self._controls.escape(message.content, only_special=role == "assistant")
        return {"role": role, "content": content, **self._controls.escape({k: v for k, v in details.items() if v})}


def _calls(field: str, message: Message) -> Sequence[Json]:
    def call(at: int) -> Json:
        made = message.tool_calls[at]
        arguments = checks.json_object(f"{field}.tool_calls[{at}].arguments", made.arguments or "{}")
        return {"id": made.id, "type": "function", "function": {"name": made.name, "arguments": arguments}}

    return list(map(call, range(len(message.tool_calls))))
