"""A busy router gathers tokens, and every stream still gets all of its own."""

import asyncio

from fake_router import running
from servers import request
from tokenloom_router import pacer


def test_streams_gather_tokens_beyond_the_rate_unless_they_ask_for_a_number(monkeypatch):
    monkeypatch.setattr(pacer, "_MESSAGES_PER_SECOND", 20)

    async def scenario():
        async with running(steps_in_flight=2) as router:
            stub = router.stub()

            async def read(**fields):
                return [message async for message in stub.GenerateStream(request([7], n=2, **fields))]

            quiet = await read(max_new_tokens=8)
            busy, fixed = await asyncio.gather(read(max_new_tokens=200), read(max_new_tokens=200, tokens_per_message=1))
            return quiet, busy, fixed, await stub.Generate(request([7], n=2, max_new_tokens=200))

    quiet, busy, fixed, whole = asyncio.run(scenario())
    assert {len(message.token_ids) for message in [*quiet, *fixed, busy[0]]} == {1}
    assert len(busy) < len(fixed)
    for messages in busy, fixed:
        for choice in whole.choices:
            own = [message for message in messages if message.index == choice.index]
            assert [id for message in own for id in message.token_ids] == choice.token_ids
            assert "".join(message.text for message in own) == choice.text
