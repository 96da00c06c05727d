"""What llm-d sees of a server."""

import pytest

import checkpoints
import peft_adapters
from cache_subscriber import Subscriber
from embedded import Embedded
from servers import ADMIN_KEY, bearer, eventually

SECRET, KEY = "0123456789abcdef", "key-of-tenant-alice"
BLOCKS = 24


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder, base = tmp_path_factory.mktemp("events"), checkpoints.random_model()
    peft_adapters.make(base, folder / "lora", peft_adapters.configs("llama")["lora"])
    (folder / "chat.jinja").write_text("{% for one in messages %}{{ one.role }}: {{ one.content }}\n{% endfor %}")
    flags = [
        *("--served-model-name", "tiny", "--chat-template", folder / "chat.jinja"),
        *("--max-total-tokens", 256, "--max-batch-total-tokens", 16 * BLOCKS, "--prometheus-port", 0),
        *("--api-keys", f"alice={KEY}", "--admin-key", ADMIN_KEY),
        *("--runtime-adapters", "--lora-adapters", f"tuned={folder / 'lora'}"),
        *("--kv-events-endpoint", "tcp://*:0", "--kv-events-replica", "pod:3000", "--kv-events-secret", SECRET),
    ]
    with Embedded(checkpoints.save(base, folder / "base"), *flags) as server:
        server.http.headers.update(bearer(KEY))
        server.events = server.log("Publishing cache events")["kv_events_endpoint"]
        yield server


def render(server, route, body, auth=("llm-d", SECRET), address=None):
    url = f"http://{address}" if address else server.url
    return server.http.post(f"{url}/kv-events/v1/{route}/render", json=body | {"model": "tiny"}, auth=auth)


def test_the_index_tells_each_requests_hit_through_evictions_and_a_restart(server):
    def in_step_with_the_pool():
        seen = server.metrics()
        return not seen["tokenloom_kv_blocks held"] and len(index.paths) == seen["tokenloom_kv_blocks cached"]

    def ask(topic, model="tiny"):
        text = f"Question {topic}: " + "why is that so? " * 9 + "Say."
        body = {"prompt": text} if topic % 2 else {"messages": [{"role": "user", "content": text}]}
        route = "completions" if topic % 2 else "chat/completions"
        rendered = render(server, route, body).raise_for_status().json()
        ids = (rendered[0] if topic % 2 else rendered)["token_ids"]
        expected = index.hit(model, ids[:-1])  # A prompt's last token is always computed.
        usage = server.http.post(f"/v1/{route}", json=body | {"model": model, "max_tokens": 1}).json()["usage"]
        assert (usage["prompt_tokens"], usage["prompt_tokens_details"]["cached_tokens"]) == (len(ids), expected)
        index.until(lambda: index.hit(model, ids) == len(ids) // 16 * 16 and in_step_with_the_pool())
        return expected

    with Subscriber(server.events) as index:
        index.until(lambda: index.clearings)
        assert (server.events.startswith("tcp://127.0.0.1:"), index.topic) == (True, "kv@pod:3000@tiny")
        assert [ask(0) > 0, ask(0) > 0, ask(0, "tuned") > 0, ask(0, "tuned") > 0] == [False, True, False, True]
        hits = [ask(topic) for topic in (*range(1, 12), *range(11, -1, -1))]
        assert (index.removals > BLOCKS, hits[11] > 0, hits[-1]) == (True, True, 0)
        server._services[0]._server.stop(None)  # As if the shard had died.
        index.until(lambda: not index.paths)
        assert [ask(0) > 0, ask(0) > 0] == [False, True]
    assert b"alice" not in index.heard
    assert SECRET not in str(server.logs())


def test_only_the_secret_opens_the_render_routes(server):
    body = {"prompt": "a " * 40}
    for auth in None, ("llm-d", KEY), (SECRET, ""):  # Without a password, the API key is sent.
        reply = render(server, "completions", body, auth)
        assert (reply.status_code, "--kv-events-secret" in reply.text) == (401, True)
    broken = server.http.post("/kv-events/v1/completions/render", json=body, headers={"authorization": b"Basic \xe9"})
    assert broken.status_code == 401
    eventually(lambda: [log for log in server.logs("Request") if log["outcome"] == "unauthenticated"])
    on_metrics_port = render(server, "completions", body, address=server._bound["metrics_address"])
    assert on_metrics_port.json() == render(server, "completions", body).json()
    assert render(server, "completions", {"prompt": [-1]}).json()["error"]["param"] == "prompt"


def test_the_routes_are_absent_by_default(tiny):
    assert render(tiny, "completions", {"prompt": "a"}).status_code == 404


def test_the_gateway_sees_the_loaded_adapters_and_no_room_for_others(server):
    def adapters():
        return [name for name in server.metrics() if name.startswith("vllm:lora_requests_info")]

    assert adapters() == ["vllm:lora_requests_info 1 tuned "]
    scrapes = (server.http.get("/metrics", headers=bearer(key)).raise_for_status().text for key in (KEY, "a guess"))
    assert ["tuned" in text for text in scrapes] == [True, False]
    server.admin("UnloadAdapter", name="tuned")
    assert adapters() == ["vllm:lora_requests_info 0  "]
