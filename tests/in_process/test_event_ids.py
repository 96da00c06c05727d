"""A stream of server-sent events goes on from any of its events, on any replica."""

import json
import time
from unittest import mock

import pytest

import checkpoints
import reciter
from embedded import Embedded

SAMPLED = {"temperature": 1.5, "max_tokens": 6, "ignore_eos": True}
USER = [{"role": "user", "content": "When is high tide?"}]
BODIES = {
    "/v1/completions": SAMPLED
    | {"prompt": ["a", "a", "the sea"], "n": 2, "echo": True, "logprobs": 1, "stream_options": {"include_usage": True}},
    "/v1/chat/completions": SAMPLED | {"messages": USER, "n": 2},
    "/generate_stream": {"inputs": "a", "parameters": {"do_sample": True, "max_new_tokens": 6}},
}
TOOL = reciter.TOOL
AGENT = {
    "/v1/chat/completions": {"messages": USER, "tools": [{"type": "function", "function": TOOL}]},
    "/v1/responses": {"input": USER, "tools": [{"type": "function", **TOOL}]},
    "/v1/messages": {
        "messages": USER,
        "max_tokens": 500,
        "tools": [{"name": TOOL["name"], "input_schema": TOOL["parameters"]}],
    },
}


def post(server, path, body, last=None):
    body = body if path == "/generate_stream" else body | {"stream": True}
    return server.http.post(path, json=body, headers={"Last-Event-ID": last} if last else {})


def events(response):
    """Each as its fields. How much of a prompt was cached is no part of a reply, and is taken out."""
    assert response.status_code in (200, 204), response.text
    found = [dict(line.split(": ", 1) for line in one.split("\n")) for one in response.text.split("\n\n") if one]
    counts = "cached_tokens", "cache_read_input_tokens", "input_tokens"
    for event in found:
        if event["data"] != "[DONE]":
            event["data"] = json.loads(event["data"], object_hook=lambda one: one | dict.fromkeys(counts))
    return found


@pytest.fixture(scope="module")
def replica(tiny_folder):
    flags = "--num-shard", 2, "--threads", 1, "--max-batch-total-tokens", 64, "--speculate", 0
    with Embedded(tiny_folder, *flags) as server:
        yield server


@pytest.mark.parametrize("path", BODIES)
def test_a_sampled_stream_with_no_seed_goes_on_from_each_event_on_another_replica(tiny, replica, path):
    whole = events(post(tiny, path, BODIES[path]))
    assert len(whole) >= 6
    assert [one["data"] for one in whole] != [one["data"] for one in events(post(tiny, path, BODIES[path]))]
    for at, event in enumerate(whole):
        response = post(replica, path, BODIES[path], event["id"])
        assert events(response) == whole[at + 1 :]
    assert response.status_code == 204


def test_equal_prompts_in_one_stream_are_sampled_apart(tiny):
    texts = ["", ""]
    for event in events(post(tiny, "/v1/completions", SAMPLED | {"prompt": ["a", "a"]}))[:-1]:
        (choice,) = event["data"]["choices"]
        texts[choice["index"]] += choice["text"]
    assert texts[0] != texts[1]


@pytest.mark.parametrize("path", AGENT)
def test_thoughts_and_calls_go_on_with_the_same_ids(agent, path):
    body = AGENT[path] | {"temperature": 0}
    whole = events(post(agent, path, body))
    assert reciter.CALL[0] in json.dumps(whole[3:])
    for at in 0, 1, 2, len(whole) // 2, *range(len(whole) - 5, len(whole)):
        assert events(post(agent, path, body, whole[at]["id"])) == whole[at + 1 :]


def test_the_events_of_a_busy_router_are_the_same(tiny):
    body = SAMPLED | {"prompt": "a", "n": 2, "max_tokens": 100}
    whole = events(post(tiny, "/v1/completions", body))
    with mock.patch("tokenloom_router.output.pacer.Pacer.may_send", return_value=False):
        assert events(post(tiny, "/v1/completions", body, whole[0]["id"])) == whole[1:]


def test_a_template_keeps_its_date_and_other_weights_refuse(tiny, tiny_copy, tmp_path):
    checkpoints.edit_tensors(tiny_copy, lambda tensors: tensors["model.norm.weight"].mul_(1.0001))
    (template := tmp_path / "dated.jinja").write_text("{{ strftime_now('%Y') }}{{ messages[0].content }}")
    path = "/v1/chat/completions"
    with Embedded(tiny_copy, "--chat-template", template) as other:
        whole = events(post(other, path, BODIES[path]))
        with mock.patch("time.time", return_value=time.time() + 400 * 86400):
            assert events(post(other, path, BODIES[path], whole[2]["id"])) == whole[3:]
    refused = post(tiny, path, BODIES[path], whole[2]["id"])
    assert refused.status_code == 409
    assert "other weights began this reply" in refused.json()["error"]["message"]


@pytest.mark.parametrize("change", [{"prompt": "b"}, {"temperature": 0}, {"max_tokens": 2}, {"seed": 2}])
def test_another_request_is_refused_and_never_spliced_on(tiny, change):
    body = SAMPLED | {"prompt": "a", "seed": 1}
    last = events(post(tiny, "/v1/completions", body))[4]["id"]
    refused = post(tiny, "/v1/completions", body | change, last)
    assert refused.status_code == 409
    assert "does not begin as it did" in refused.json()["error"]["message"]


@pytest.mark.parametrize(
    "last",
    ["3", "0-00000000-1-1-x-0123456789ab", "1-00000000-1-ffffffffff-x-0123456789ab", "1-00000000-1-1-x-0123456789"],
)
def test_an_id_of_no_event_is_refused_by_name(tiny, last):
    refused = post(tiny, "/v1/completions", {"prompt": "a"}, last)
    assert (refused.status_code, refused.json()["error"]["param"]) == (400, "Last-Event-ID")


def test_ids_can_be_switched_off_for_clients_that_read_only_data_lines(tiny_folder):
    with Embedded(tiny_folder, "--no-event-ids") as server:
        assert {name for one in events(post(server, "/v1/completions", {"prompt": "a"})) for name in one} == {"data"}
