"""OpenTelemetry traces. A call's spans are made when it has ended, so that no step pays for them."""

import asyncio
import threading
import time
from collections.abc import Mapping

from opentelemetry import trace
from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk.resources import SERVICE_NAME, OTELResourceDetector, Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from opentelemetry.util.types import AttributeValue

from tokenloom_router.admission.caller import Caller
from tokenloom_router.telemetry import gen_ai

_FLUSH_SECONDS = 1
_IN_GEN_AI = "prompt_tokens", "generated_tokens"  # The conventions have their own names for these facts.


class Traces:
    def __init__(self, endpoint: str, service_name: str | None) -> None:
        # A name that is given here overrides the SDK's own variables, so they are read first.
        name = service_name or OTELResourceDetector().detect().attributes.get(SERVICE_NAME) or "tokenloom"
        resource = Resource.create({SERVICE_NAME: name})
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(endpoint, insecure=not endpoint.startswith("https://"))
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("tokenloom")

    def record(self, caller: Caller, facts: Mapping[str, str | float]) -> str:
        """Returns the trace's id."""
        epoch = time.time() - time.monotonic()

        def stamp(moment: float) -> int:
            return round((epoch + moment) * 1e9)

        parent = TraceContextTextMapPropagator().extract(caller.headers)
        name = gen_ai.span_name(caller.inference) if caller.inference else caller.route
        span = self._tracer.start_span(
            name, parent, trace.SpanKind.SERVER, _attributes(caller, facts), start_time=stamp(caller.arrived_at)
        )
        if facts["outcome"] in ("error", "unavailable"):
            span.set_status(trace.StatusCode.ERROR)
        inside = trace.set_span_in_context(span)
        for one in caller.generations:
            phases = {"queue": one.queued_at, "prefill": one.started_at, "decode": one.answered_at}
            ends = one.started_at, one.answered_at, one.updated_at
            for (name, start), end in zip(phases.items(), ends, strict=True):
                if start:
                    self._tracer.start_span(name, inside, start_time=stamp(start)).end(stamp(end) if end else None)
        span.end()
        return trace.format_trace_id(span.get_span_context().trace_id)

    async def close(self) -> None:
        """The exporter retries for long, and a collector that is down must not hold up the exit."""
        flush = threading.Thread(target=self._provider.shutdown, daemon=True)
        flush.start()
        await asyncio.to_thread(flush.join, _FLUSH_SECONDS)


def _attributes(caller: Caller, facts: Mapping[str, str | float]) -> dict[str, AttributeValue]:
    found: dict[str, AttributeValue] = {f"tokenloom.{name}": facts[name] for name in facts if name not in _IN_GEN_AI}
    if facts["outcome"] not in ("ok", "cancelled"):
        found["error.type"] = facts["outcome"]
    return found | (gen_ai.attributes(caller, caller.inference) if caller.inference else {})
