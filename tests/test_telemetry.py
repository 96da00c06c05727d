"""Metrics, traces and the log of requests."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2, trace_service_pb2_grpc

from servers import PATIENCE, Server, eventually, refusal, request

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
def server(tiny_folder):
    collector, listener = Collector(), grpc.server(ThreadPoolExecutor(1))
    trace_service_pb2_grpc.add_TraceServiceServicer_to_server(collector, listener)
    endpoint = f"http://127.0.0.1:{listener.add_insecure_port('127.0.0.1:0')}"
    listener.start()
    env = {"OTEL_BSP_SCHEDULE_DELAY": "50", "PROMETHEUS_PORT": "tcp://10.0.0.1:9090"}
    with Server(tiny_folder, "--otlp-endpoint", endpoint, "--otlp-service-name", "ours", env=env) as server:
        server.collector = collector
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
        "vllm:generation_tokens_total": 20,
        "vllm:time_to_first_token_seconds_count": 2,
        "tokenloom_requests_total invalid": 2,
        f"tokenloom_tenant_tokens_total generated {odd}": 20,
        f"tokenloom_tenant_tokens_total prompt {odd}": 80,
    }
    after = server.metrics()
    assert {name: after[name] - before.get(name, 0) for name in expected} == expected


def test_gauges_show_the_queue_and_the_pool(server):
    (rank,) = server.ranks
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

    eventually(lambda: spans().keys() == {route, "queue", "prefill", "decode"})
    whole, *phases = (spans()[name] for name in (route, "queue", "prefill", "decode"))
    assert (whole.parent_span_id.hex(), {span.parent_span_id for span in phases}) == (PARENT, {whole.span_id})
    moments = [moment for span in phases for moment in (span.start_time_unix_nano, span.end_time_unix_nano)]
    moments = [whole.start_time_unix_nano, *moments, whole.end_time_unix_nano]
    assert moments == sorted(moments)
    assert "ours" in server.collector.services


@pytest.mark.parametrize("header", ["x-request-id", "x-tenant-id"])
def test_a_name_that_is_not_plain_text_is_refused(server, header):
    for value in b"a" * 129, b"caf\xe9", b"a\tb":
        reply = server.http.post("/v1/completions", json={"prompt": "a"}, headers={header: value})
        assert (reply.status_code, reply.json()["error"]["param"]) == (400, header)
