"""A model's chat template."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

from tokenloom_common import lean
from tokenloom_common.config import ChatTemplate
from tokenloom_common.errors import one_line
from tokenloom_router.errors import InvalidArgumentError

Json = dict[str, Any]

_OWN_VARIABLES = {
    *("add_generation_prompt", "chat_template", "continue_final_message", "conversations"),
    *("documents", "messages", "return_assistant_tokens_mask", "tools"),
}


class Template:
    def __init__(self, template: ChatTemplate) -> None:
        self._template = template

    def mentions(self, text: str) -> bool:
        return text in self._template.source or text in self._template.source_for_tools

    @cached_property
    def _render(self) -> Any:
        """A server that gets no chat never pays for this import."""
        lean.import_transformers()
        from transformers.utils.chat_template_utils import render_jinja_template

        return render_jinja_template

    def render(
        self,
        messages: list[Json],
        tools: list[Json] | None = None,
        variables: Mapping[str, Any] | None = None,
        *,
        reply: bool = False,
        continuing: bool = False,
    ) -> str:
        """In transformers' sandbox. With `reply`, it ends where the assistant's next message starts."""
        variables, special_tokens = variables or {}, self._template.special_tokens
        if taken := variables.keys() & {*_OWN_VARIABLES, *special_tokens}:
            raise InvalidArgumentError("chat.template_variables", f"may not set {min(taken)}")
        render = self._render
        try:
            (text,), _ = render(
                conversations=[messages],
                tools=tools,
                chat_template=self._template.source_for_tools if tools else self._template.source,
                add_generation_prompt=reply,
                continue_final_message=continuing,
                **special_tokens,
                **variables,
            )
        except Exception as error:  # A template may raise anything.
            raise InvalidArgumentError("chat.messages", f"do not suit the template: {one_line(error):.300}") from None
        return str(text)
