"""Metrics, traces and the log of requests."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc
from opentelemetry.semconv._incubating.attributes import gen_ai_attributes
from prometheus_client.parser import text_string_to_metric_families

import kserve
from cache_subscriber import Subscriber
from servers import PATIENCE, Server, eventually, refusal, request
from tokenloom_router import errors
from tokenloom_router.admission.caller import Caller
from tokenloom_router.api.grpc import errors as grpc_errors
from tokenloom_router.api.tgi.routes import PROTOCOL
from tokenloom_router.scheduler.scheduler import Scheduler
from tokenloom_router.telemetry.metrics import Metrics
from tokenloom_router.telemetry.traces import Traces

TRACE, PARENT = "0af7651916cd43dd8448eb211c80319c", "b7ad6b7169203331"


class Collector(trace_service_pb2_grpc.TraceServiceServicer):
    def __init__(self):
        self.spans, self.services = [], set()

    def Export(self, batch, context):
        for resource in batch.resource_spans:
            self.services |= {one.value.string_value for one in resource.resource.attributes}
            self.spans += [span for scope in resource.scope_spans for span in scope.spans]
        return trace_service_pb2.ExportTraceServiceResponse()


@pytest.fixture(scope="module")
def server(tiny_folder, tmp_path_factory):
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    endpoint = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    env = {"OTEL_BSP_SCHEDULE_DELAY": "50", "OTEL_SERVICE_NAME": "overridden"}
    (template := tmp_path_factory.mktemp("telemetry") / "chat.jinja").write_text("{{ messages[0].content }}")
    flags = "--otlp-endpoint", endpoint, "--otlp-service-name", "ours", "--prometheus-port", 0
    flags += "--served-model-name", "tiny,alias", "--chat-template", template, "--kv-events-endpoint", "tcp://*:0"
    with Server(tiny_folder, *flags, "--speculate", 0, env=env) as server:
        server.collector, server.endpoint = collector, endpoint
        yield server
    listener.stop(None)


def test_metrics_count_what_was_served(server):
    before, odd = server.metrics(), 'a"b\\n} 1'
    for _ in range(2):
        probe = request([9] * 40, max_new_tokens=5, n=2, ignore_eos=True)
        server.stub.Generate(probe, metadata=[("x-tenant-id", odd)], timeout=PATIENCE)
    refusal(server.generate, "a", top_p=2)
    server.http.post("/generate_stream", json={"inputs": "a", "parameters": {"top_p": 2}})
    server.info()
    expected = {
        "tgi_request_count": 4,
        "tgi_request_success": 2,
        "tgi_request_failure validation": 2,
        "tgi_request_input_length_sum": 80,
        "tgi_request_generated_tokens_sum": 20,
        "tgi_batch_inference_count": 10,
        "tgi_request_mean_time_per_token_duration_count": 2,
        "vllm:prompt_tokens_total": 80,
        "vllm:prefix_cache_hits_total": 32,
        "vllm:request_prefill_kv_computed_tokens_sum": 48,
        "vllm:request_prefill_time_seconds_count": 2,
        "vllm:generation_tokens_total": 20,
        "vllm:time_to_first_token_seconds_count": 2,
        "vllm:time_per_output_token_seconds_count": 16,
        "vllm:time_per_output_token_seconds_bucket +Inf": 16,
        "vllm:inter_token_latency_seconds_count": 16,
        "vllm:request_success_total length": 4,
        "vllm:request_success_total stop": 0,
        "tokenloom_requests_total invalid": 2,
        f"tokenloom_tenant_tokens_total generated {odd}": 20,
        f"tokenloom_tenant_tokens_total prompt {odd}": 80,
    }
    after = server.metrics()
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected
    gaps, whole = (
        after[name] - before[name]
        for name in ("vllm:time_per_output_token_seconds_sum", "vllm:request_inference_time_seconds_sum")
    )
    assert 0 < gaps < 2 * whole  # Each request has two choices.
    for claim in {}, {"x-tenant-id": odd}:
        assert "tenant=" not in server.http.get("/metrics", headers=claim).text


def test_choices_are_counted_by_how_they_end(server):
    before = server.metrics()
    server.generate("a", n=3, stop_token_ids=[9], logit_bias={9: 100})
    (rank,) = server.ranks
    rank.suspend()
    try:
        stream = server.stream("a", n=2)
        eventually(lambda: (seen := server.metrics())["tgi_queue_size"] + seen["tgi_batch_current_size"] == 2)
        stream.cancel()
        eventually(lambda: server.metrics()["vllm:request_success_total abort"] == 2)
    finally:
        rank.resume()
    assert server.metrics()["vllm:request_success_total stop"] - before["vllm:request_success_total stop"] == 3


def test_counters_go_on_when_the_scheduler_is_replaced():
    metrics, old, new = Metrics(bool, bool, int), Scheduler(8, 8, 8), Scheduler(8, 8, 8)
    seen = []
    for scheduler in old, new, old:  # As after a load that has failed.
        metrics.watch("model", scheduler, int)
        scheduler.preemptions += 2
        metrics.count_step(1, 1)
        families = text_string_to_metric_families(metrics.render([]).decode())
        values = {one.name: one.value for family in families for one in family.samples}
        seen.append((values["vllm:num_preemptions_total"], values["tgi_batch_next_size_count"]))
    assert seen == [(2, 1), (4, 2), (6, 3)]


def test_cache_events_count_the_pools_blocks_and_by_default_have_no_tokens(server):
    server.generate([6] * 40, max_new_tokens=1)
    with Subscriber(server.log("Publishing cache events")["kv_events_endpoint"]) as index:
        index.until(lambda: len(index.paths) == server.metrics()["tokenloom_kv_blocks cached"] >= 2)
    assert (set(index.paths.values()), index.topic) == ({("tiny", "")}, f"kv@{server.url[7:]}@tiny")
    assert server.log("The cache events have no token ids")["level"] == "WARNING"


def test_gauges_show_the_queue_and_the_pool(server):
    (rank,) = server.ranks
    time.sleep(1)  # An earlier call's last step, which only frees its blocks, is answered after the call has ended.
    rank.suspend()
    try:
        streams = [server.stream([8] * 40, max_new_tokens=1)]
        eventually(lambda: server.metrics()["vllm:num_requests_running"] == 1)
        streams.append(server.stream("a", n=3, max_new_tokens=1))
        eventually(lambda: server.metrics()["vllm:num_requests_waiting"] == 3)
        seen = server.metrics()
    finally:
        rank.resume()
    blocks = server.info().limits.max_batch_total_tokens // 16
    assert (seen["tgi_queue_size"], seen["tgi_batch_current_size"], seen["tokenloom_kv_blocks held"]) == (3, 1, 3)
    assert seen["vllm:kv_cache_usage_perc"] == 3 / blocks
    assert [len(list(stream)) for stream in streams] == [1, 3]


@pytest.mark.parametrize("route", ["Generate", "/v1/completions"])
def test_a_request_has_one_log_line_and_continues_its_callers_trace(server, route):
    trace, id = TRACE[:-2] + f"{len(route):02}", f'{route} {{x}} "y"'
    headers = [("traceparent", f"00-{trace}-{PARENT}-01"), ("x-request-id", id)]
    if route == "Generate":
        probe = request([7, 8], max_new_tokens=3, ignore_eos=True)
        assert server.stub.Generate(probe, metadata=headers, timeout=PATIENCE).details.request_id == id
    else:
        body = {"prompt": [7, 8], "max_tokens": 3, "ignore_eos": True}
        assert server.http.post(route, json=body, headers=headers).headers["x-request-id"] == id
    (log,) = eventually(lambda: [log for log in server.logs("Request") if log["request_id"] == id])
    facts = [log[name] for name in ("route", "outcome", "tenant", "prompt_tokens", "generated_tokens", "trace_id")]
    assert facts == [route, "ok", "default", 2, 3, trace]

    def spans():
        return {span.name: span for span in server.collector.spans if span.trace_id.hex() == trace}

    names = "text_completion tiny", "queue", "prefill", "decode"
    eventually(lambda: spans().keys() == set(names))
    whole, *phases = (spans()[name] for name in names)
    assert attributes(whole)["tokenloom.route"] == route
    assert (whole.parent_span_id.hex(), {span.parent_span_id for span in phases}) == (PARENT, {whole.span_id})
    moments = [moment for span in phases for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    moments = [whole.start_time_unix_nano, *moments, whole.end_time_unix_nano]
    assert moments == sorted(moments)
    assert "ours" in server.collector.services


def attributes(span):
    def plain(value):
        found = getattr(value, value.WhichOneof("value"))
        return list(map(plain, found.values)) if value.HasField("array_value") else found

    return {one.key: plain(one.value) for one in span.attributes}


def span_of(server, id):
    return eventually(lambda: [one for one in server.collector.spans if id in attributes(one).values()])[0]


def test_a_span_follows_the_gen_ai_conventions_and_holds_no_text(server):
    body = {"model": "alias", "messages": [{"role": "user", "content": "private " * 20}], "stop": "private"}
    body |= {"n": 2, "seed": -1, "temperature": 0.5, "top_k": 3, "max_tokens": 2, "ignore_eos": True}
    server.http.post("/v1/chat/completions", json=body)
    usage = server.http.post("/v1/chat/completions", json=body).json()["usage"]
    id = server.http.post("/v1/chat/completions", json=body | {"stream": True}).headers["x-request-id"]
    unseeded = server.http.post("/v1/chat/completions", json=body | {"stream": True, "seed": None})
    assert "gen_ai.request.seed" not in attributes(span_of(server, unseeded.headers["x-request-id"]))
    span = span_of(server, id)
    found = {name: value for name, value in attributes(span).items() if not name.startswith("tokenloom.")}
    assert (span.name, b"private" in span.SerializeToString()) == ("chat alias", False)
    assert found.keys() <= {value for value in vars(gen_ai_attributes).values() if isinstance(value, str)}
    assert 0 < found.pop("gen_ai.response.time_to_first_chunk") < PATIENCE
    assert {name.removeprefix("gen_ai."): value for name, value in found.items()} == {
        "operation.name": "chat",
        "provider.name": "tokenloom",
        "request.model": "alias",
        "request.stream": True,
        "request.choice.count": 2,
        "request.seed": -1,
        "request.max_tokens": 2,
        "request.temperature": 0.5,
        "request.top_k": 3,
        "request.top_p": 1,
        "request.frequency_penalty": 0,
        "request.presence_penalty": 0,
        "response.id": id,
        "response.model": "tiny",
        "response.finish_reasons": ["length", "length"],
        "usage.input_tokens": usage["prompt_tokens"],
        "usage.cache_read.input_tokens": usage["prompt_tokens_details"]["cached_tokens"],
        "usage.output_tokens": 4,
    }


def test_the_span_of_a_refusal_has_its_kind_and_no_name_that_the_caller_made_up(server):
    for body, name in ({"top_p": 2}, "text_completion tiny"), ({"model": "made up"}, "/v1/completions"):
        span = span_of(server, server.complete(prompt="a", **body).headers["x-request-id"])
        assert (span.name, attributes(span)["error.type"]) == (name, "invalid")
        assert b"made up" not in span.SerializeToString()


@pytest.mark.parametrize("header", ["x-request-id", "x-tenant-id"])
def test_a_name_that_is_not_plain_text_is_refused(server, header):
    for value in b"a" * 129, b"caf\xe9", b"a\tb":
        reply = server.http.post("/v1/completions", json={"prompt": "a"}, headers={header: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, header)


@pytest.mark.parametrize(
    ("env", "name"),
    [
        ({}, "tokenloom"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "team=a,service.name=listed"}, "listed"),
        ({"OTEL_RESOURCE_ATTRIBUTES": "service.name=listed", "OTEL_SERVICE_NAME": "named"}, "named"),
    ],
)
def test_without_the_flag_the_sdks_variables_name_the_service(server, monkeypatch, env, name):
    for variable, value in env.items():
        monkeypatch.setenv(variable, value)
    traces = Traces(server.endpoint, None)
    traces.record(Caller("Info", {}), {"outcome": "ok"})
    asyncio.run(traces.close())
    eventually(lambda: name in server.collector.services)


def line_of(server, id):
    (log,) = eventually(lambda: [log for log in server.logs("Request") if log["request_id"] == id])
    return log


@pytest.mark.parametrize(
    ("call", "body", "facts"),
    [
        ("POST /v1/completions", {"prompt": "a", "max_tokens": 9999}, {"status": "400", "field": "max_tokens"}),
        ("POST /v1/completions", {"model": "other"}, {"status": "404", "field": "model"}),
        ("POST /generate", {"inputs": "a", "parameters": {"top_p": 2}}, {"status": "422", "field": "top_p"}),
        ("POST /generate_stream", {"inputs": "a", "parameters": {"top_p": 2}}, {"status": "422", "field": "top_p"}),
        ("GET /v1/audio?key=k", None, {"status": "404", "method": "GET", "path": "/v1/audio"}),
        ("PUT /generate", None, {"status": "405", "method": "PUT", "path": "/generate", "route": "(no route)"}),
    ],
)
def test_the_line_of_an_http_refusal_has_its_status_and_field(server, call, body, facts):
    log = line_of(server, server.http.request(*call.split(), json=body).headers["x-request-id"])
    assert {name: log.get(name) for name in facts} == facts
    assert (log["outcome"], f'status="{facts["status"]}"' in log["message"]) == ("invalid", True)


def test_the_line_of_a_grpc_refusal_has_its_status_and_field(server):
    def refused(call, message):
        error = refusal(call, message, timeout=PATIENCE)
        log = line_of(server, dict(error.trailing_metadata())["x-request-id"])
        assert log["status"] == error.code().name
        return log["status"], log.get("field") or log["path"]

    stub, bad = kserve.Stub(server.channel), kserve.infer(text_input="a", max_tokens=9999)
    assert refused(server.stub.Generate, request("a", top_p=2)) == ("INVALID_ARGUMENT", "top_p")
    assert refused(stub.ModelInfer, bad) == ("INVALID_ARGUMENT", "max_tokens")
    assert refused(server.channel.unary_unary("/a.B/C"), b"") == ("UNIMPLEMENTED", "/a.B/C")
    for field, message in ("max_tokens", bad), ("stop", kserve.infer(stop="yes")):
        id = f"streamed {field}"
        (reply,) = stub.ModelStreamInfer(iter([message]), metadata=[("x-request-id", id)], timeout=PATIENCE)
        assert reply.error_message.startswith(field)
        found = eventually(
            lambda id=id: [log for log in server.logs() if log.get("request_id") == id and "field" in log]
        )
        assert [(log["status"], log["field"]) for log in found] == [("INVALID_ARGUMENT", field)]


def test_a_callers_text_is_logged_quoted_and_cut(server):
    forged = 'x" outcome="ok"\n\x1b[0m{0}' + "y" * 5000
    named = server.complete(prompt="a", **{forged: 1})
    asked = server.http.get("/" + "".join(f"%{ord(one):02x}" for one in forged))
    for reply, fact in (named, "field"), (asked, "path"):
        log = line_of(server, reply.headers["x-request-id"])
        assert 100 <= len(log[fact]) <= 128
        assert (log["message"].isprintable(), 'outcome="ok"' in log["message"]) == (True, False)


def test_an_error_has_the_status_of_its_nearest_kind():
    overflow = errors.ContextOverflowError("prompt", "is too long")
    codes = [grpc_errors._status(error).code for error in (overflow, errors.FingerprintMismatchError())]
    assert codes == [grpc.StatusCode.INVALID_ARGUMENT.value[0], grpc.StatusCode.FAILED_PRECONDITION.value[0]]
    assert PROTOCOL.status_of(overflow) == 422
