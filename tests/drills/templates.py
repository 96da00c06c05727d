"""Checks published chat templates: the prompt, and the reading of each one's own thoughts and calls."""

import argparse
import re
from dataclasses import replace
from pathlib import Path

import jsonschema
from loguru import logger

import dialects
from dialects import ANSWER, CALLS, QUESTION, SCHEMAS, THOUGHT, TOOLS, calls_in, our_calls, template_calls
from tokenloom_router.requests.request import Message

# A template comes without its tokenizer, so its tokens are guessed from their spelling.
SPECIAL = re.compile(r"<[|｜][^<>\s]{1,40}>|<[^<>\s]{1,40}[|｜]>|\[/?[A-Z_]{4,20}]")
ENDINGS = [
    *("<|im_end|>", "<|eot_id|>", "<|eom_id|>", "<|END_OF_TURN_TOKEN|>", "<｜end▁of▁sentence｜>", "<seed:eos>", "[e~["),
    *("<|return|>", "<|call|>", "<turn|>", "<|tool_response>", "<|end_of_text|>", "<SPECIAL_12>", "<end_of_sentence>"),
    *("<sep>", "<|role_end|>", "<|eot|>", "</assistant>", "<|calls|>", "<|end_of_msg|>", "<|ifm|im_end|>"),
    *("<|content_model_end_sampling|>", "<｜hy_eos:opensource｜>"),
]
THINKING = {"enable_thinking": True, "thinking": True, "reasoning_effort": "high"}


def thinking_messages(content, **more):
    fields = "reasoning_content", "thinking", "reasoning", "thought"
    yield from ({"content": content, field: THOUGHT, **more} for field in fields)
    yield {"content": [{"type": "thinking", "thinking": THOUGHT}, {"type": "text", "text": content}], **more}


def rendered(chats, message):
    try:
        return chats.own_reply(message, **THINKING)
    except Exception:
        return ""


def own_calls(chats):
    """The most calls that the template writes, and the message that makes it do so."""
    for calls in CALLS, CALLS[:1]:
        as_text = [
            one | {"function": one["function"] | {"arguments": ours.arguments}}
            for one, ours in zip(template_calls(calls), our_calls(calls), strict=True)
        ]
        for content in "", None:
            for given in template_calls(calls), as_text:
                text = rendered(chats, message := {"content": content, "tool_calls": given})
                if "low tide" in text and len(re.findall(r"(?<!low )tide", text)) >= len(calls):
                    return calls, message
    return None, None


def check(chats, calls, message):
    """Yields what is wrong."""
    answers = [Message("tool", f"Result {at}", tool_call_id=one.id) for at, one in enumerate(our_calls(calls))]
    ours = [Message("system", "Be brief."), QUESTION, Message("assistant", tool_calls=our_calls(calls)), *answers]
    ours += [Message("assistant", ANSWER), Message("user", "And low?")]
    theirs = [
        {"role": one.role, "content": one.content} | ({"tool_call_id": one.tool_call_id} if one.tool_call_id else {})
        for one in ours
    ]
    theirs[2] |= message
    expected = chats.by_transformers(theirs, reply=True)
    if (prompt := chats.prompt(ours, tools=TOOLS)) != expected:
        lost = [text for text in ("Be brief.", "Looks up tide_table.", "Result 0") if text not in expected]
        yield (
            f"the prompt differs, as the template loses {lost}"
            if lost and all(one in prompt for one in lost)
            else "THE PROMPT DIFFERS"
        )

    def thought(content, **more):
        texts = (rendered(chats, one) for one in thinking_messages(content, **more))
        return next((text for text in texts if THOUGHT in text), None)

    opened = chats.request(reasoning_effort="high", tools=TOOLS).reading.reader(b"").thinking
    closer = chats.validator.dialect.syntax.thoughts.closer if opened else ""
    cases = [
        (thought("", tool_calls=message["tool_calls"]), THOUGHT, "", calls),
        (thought(ANSWER), THOUGHT, ANSWER, []),
        *(
            (text if closer.strip() in text else closer + text, "", *rest)
            for text, *rest in [
                (rendered(chats, message), "", calls),
                (rendered(chats, {"content": ANSWER}), ANSWER, []),
            ]
        ),
    ]
    strict = [replace(tool, strict=True) for tool in TOOLS]
    for text, *wanted in (case for case in cases if case[0]):
        ways = [({}, 1), ({}, 10_000), ({"tools": strict}, 1), *[({"tool_choice": "required"}, 1)] * bool(wanted[2])]
        for fields, chunk in ways:
            try:
                got = chats.read(chats.request(**{"reasoning_effort": "high", "tools": TOOLS} | fields), text, chunk)
                assert [got.reasoning, got.text.strip(), calls_in(got)] == wanted, (got.reasoning, got.text, got.calls)
            except Exception as error:
                held = "is not allowed" in str(error)
                yield (
                    f"a grammar asks for another spelling: {error}"
                    if held
                    else f"READING {text!r:.200}: {error!r:.300}"
                )
                break
    request = chats.request(reasoning_effort="high", tools=TOOLS, tool_choice="required", max_reasoning_tokens=5)
    for seed in range(5):
        got = chats.draw(request, seed)
        try:
            assert (bool(got.calls), got.text) == (True, ""), (got.finish, got.text)
            for name, arguments in calls_in(got):
                jsonschema.validate(arguments, SCHEMAS[name] | {"additionalProperties": False})
        except Exception as error:
            yield f"DRAWING {chats.prompts.decode([one.id for one in got.tokens], False)!r:.400}: {error!r:.200}"
            break


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("templates", type=Path, nargs="+")
    logger.remove()
    checked = passed = 0
    for path in parser.parse_args().templates:
        source = path.read_text()
        chats = dialects.Chats(source, sorted(set(SPECIAL.findall(source))), [one for one in ENDINGS if one in source])
        calls, message = own_calls(chats)
        if not calls:
            print(f"{path.stem}: transformers renders no call with it")
            continue
        try:
            faults = list(check(chats, calls, message))
        except Exception as error:
            faults = [f"FAILED {error!r:.300}"]
        checked, passed = checked + 1, passed + (not any(one[:2].isupper() for one in faults))
        print(f"{path.stem}:", *faults or ["ok"], sep="\n  " if faults else " ", flush=True)
    print(f"{passed} of {checked} passed")
