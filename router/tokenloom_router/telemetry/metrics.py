"""Prometheus metrics, under the names that TGI's and vLLM's dashboards, autoscalers and gateways read."""

import time
from bisect import bisect_left
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from itertools import accumulate

import prometheus_client
from prometheus_client import CollectorRegistry, Histogram, Metric, generate_latest
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from tokenloom_common import logs
from tokenloom_common.cache import BLOCK_TOKENS
from tokenloom_router.output.choice import Finish
from tokenloom_router.output.generation import Generation
from tokenloom_router.scheduler.scheduler import Scheduler

OUTCOMES = ("ok", "cancelled", "invalid", "overloaded", "unavailable", "unauthenticated", "error")

_SECONDS = [step * 10.0**power for power in range(-3, 3) for step in (1, 2.5, 5)]
_GAP_SECONDS = [round(step * 10.0**power, 4) for power in range(-3, 2) for step in (1, 1.5, 2.5, 5, 7.5)]
_SIZES = [step * 10**power for power in range(6) for step in (1, 2, 5)]
# Callers may choose tenants' names, and each costs the scraper two series for good.
_MOST_TENANTS = 256
_OTHER_TENANTS = "(others)"
_TGI_ERRORS = {"invalid": "validation", "cancelled": "dropped", "error": "generation"}
# Each with its help, its buckets, and its names.
_HISTOGRAMS: dict[str, tuple[str, Sequence[float], str, str]] = {
    "duration": ("Seconds from arrival to end.", _SECONDS, "tgi_request_duration", "e2e_request_latency_seconds"),
    "queue": ("Seconds in the queue.", _SECONDS, "tgi_request_queue_duration", "request_queue_time_seconds"),
    "inference": ("Seconds after it.", _SECONDS, "tgi_request_inference_duration", "request_inference_time_seconds"),
    "per token": (
        "A request's mean seconds between tokens.",
        _SECONDS,
        "tgi_request_mean_time_per_token_duration",
        "request_time_per_output_token_seconds",
    ),
    "first token": ("Seconds from arrival to the first token.", _SECONDS, "", "time_to_first_token_seconds"),
    "prefill": ("Seconds from the queue's end to the first token.", _SECONDS, "", "request_prefill_time_seconds"),
    "computed": ("A request's prompt tokens that were not cached.", _SIZES, "", "request_prefill_kv_computed_tokens"),
    "prompt": ("A request's prompt tokens.", _SIZES, "tgi_request_input_length", "request_prompt_tokens"),
    "generated": ("A request's new tokens.", _SIZES, "tgi_request_generated_tokens", "request_generation_tokens"),
    "step size": ("Sequences in a step.", _SIZES, "tgi_batch_next_size", ""),
    "step": ("Seconds for a step.", _SECONDS, "tgi_batch_inference_duration", ""),
    "forward": ("Seconds for a step.", _SECONDS, "tgi_batch_forward_duration", ""),
}


class Metrics:
    def __init__(self, ready: Callable[[], bool], stale: Callable[[], bool], evictions: Callable[[], int]) -> None:
        prometheus_client.disable_created_metrics()  # type: ignore[no-untyped-call]
        self._ready = ready
        self._stale = stale
        self._evictions = evictions
        self._registry = CollectorRegistry()
        self._families: dict[str, Histogram] = {}  # By name.
        self._histograms: dict[str, list[Histogram]] = {}
        self._model: dict[str, str] = {}
        self._scheduler: Scheduler | None = None
        self._outcomes = Counter(dict.fromkeys(OUTCOMES, 0))
        self._tokens: dict[str, Counter[str]] = {}  # By tenant, and then by kind.
        self._finishes = Counter(stop=0, length=0, abort=0)
        self._gaps = _QuickHistogram(_GAP_SECONDS)
        self._steps = 0
        self._earlier = Counter[str]()  # What to add to the scheduler's counts, for those that it has replaced.

    def watch(
        self, model: str, scheduler: Scheduler, restarts: Callable[[], int], adapters: Collection[str] = ()
    ) -> None:
        """In place of the last scheduler. The counters go on. `adapters` is a live view of the loaded ones' names."""
        if self._scheduler:
            self._earlier.update(_counts(self._scheduler))
        self._earlier.subtract(_counts(scheduler))
        self._model, self._scheduler, self._restarts = {"model_name": model}, scheduler, restarts
        self._adapters = adapters
        for key, (about, buckets, tgi, vllm) in _HISTOGRAMS.items():
            made = self._histograms[key] = []
            if tgi:
                made.append(self._histogram(tgi, about, buckets))
            if vllm:
                made.append(self._histogram(f"vllm:{vllm}", about, buckets, "model_name").labels(model))

    def count_step(self, spans: int, seconds: float) -> None:
        self._steps += 1
        self._observe({"step size": spans, "step": seconds, "forward": seconds})

    def count_tokens(self, generation: Generation, tokens: int, first: bool) -> None:
        counts = self._counts_of(generation.request.tenant)
        counts["generated"] += tokens
        if first:
            counts.update(prompt=len(generation.request.input), cached=generation.cached_tokens)
            self._observe({"first token": time.monotonic() - generation.arrived_at})

    def count_gap(self, seconds: float | None) -> None:
        """Between two tokens of a choice."""
        if seconds is not None:
            self._gaps.observe(seconds)

    def count_call(self, outcome: str, generations: list[Generation], seconds: float) -> None:
        self._outcomes[outcome] += 1
        for one in generations:
            self._finishes.update("length" if finish is Finish.LENGTH else "stop" for finish in one.finishes.values())
            if outcome == "cancelled":
                self._finishes["abort"] += len(one.outputs) - len(one.finishes)
        for one in generations if outcome == "ok" else ():
            self._observe({"duration": seconds, "queue": one.queue_seconds, "inference": one.generation_seconds})
            self._observe({"prompt": len(one.request.input), "generated": one.new_tokens})
            if one.started_at and one.answered_at:
                computed = len(one.request.input) - one.cached_tokens
                self._observe({"prefill": one.answered_at - one.started_at, "computed": computed})
            if one.answered_at and (gaps := one.new_tokens / one.request.n - 1) > 0:
                self._observe({"per token": (one.updated_at - one.answered_at) / gaps})

    @property
    def tenants(self) -> Collection[str]:
        return self._tokens.keys()

    def render(self, tenants: Collection[str] | None) -> bytes:
        """Names no tenant but those given. None is for a reader who lacks a key, and may not see adapters either."""
        families = [*self._collect(), *self._registry.collect()]
        if tenants is not None and self._scheduler:
            families.append(self._loaded_adapters())
        if tenants:
            families.append(self._by_tenant(tenants))
        return generate_latest(_Fixed(families))

    def _histogram(self, name: str, about: str, buckets: Sequence[float], *labels: str) -> Histogram:
        if name not in self._families:
            self._families[name] = Histogram(name, about, labels, buckets=buckets, registry=self._registry)
        return self._families[name]

    def _counts_of(self, tenant: str) -> Counter[str]:
        if tenant not in self._tokens:
            tenant = tenant if len(self._tokens) < _MOST_TENANTS else _OTHER_TENANTS
            self._tokens.setdefault(tenant, Counter())
        return self._tokens[tenant]

    def _observe(self, values: dict[str, float]) -> None:
        for key, value in values.items():
            for histogram in self._histograms.get(key, ()):
                histogram.observe(value)

    def _collect(self) -> Iterator[Metric]:
        outcomes, calls = self._outcomes, "Calls that asked for a generation"
        yield _family("tokenloom_ready", "gauge", "1 while the server is ready.", ({}, self._ready()))
        about = "1 while a file of keys or certificates cannot be used, and its old contents hold."
        yield _family("tokenloom_credentials_stale", "gauge", about, ({}, self._stale()))
        about = "Log lines that standard error did not take, of this host's processes."
        yield _family("tokenloom_log_lines_dropped", "counter", about, ({}, logs.stream().dropped))
        about = "Silent HTTP connections that were closed to make room for new ones."
        yield _family("tokenloom_http_connections_evicted", "counter", about, ({}, self._evictions()))
        by_outcome = (({"outcome": outcome}, count) for outcome, count in outcomes.items())
        yield _family("tokenloom_requests", "counter", f"{calls}, by how they ended.", *by_outcome)
        # TGI's counters lack the _total that the library would add to a counter.
        yield _family("tgi_request_count", "unknown", f"{calls}.", ({}, outcomes.total()))
        yield _family("tgi_request_success", "unknown", f"{calls} and got it.", ({}, outcomes["ok"]))
        failures = (({"err": _TGI_ERRORS.get(name, name)}, count) for name, count in outcomes.items() if name != "ok")
        yield _family("tgi_request_failure", "unknown", f"{calls} and did not get it.", *failures)
        yield _family("tgi_batch_inference_count", "unknown", "Steps.", ({}, self._steps))
        if self._scheduler:
            yield from self._collect_engine(self._scheduler)

    def _collect_engine(self, scheduler: Scheduler) -> Iterator[Metric]:
        model, pool, tokens = self._model, scheduler.pool, sum(self._tokens.values(), Counter[str]())
        counts = {name: count + self._earlier[name] for name, count in _counts(scheduler).items()}
        for about, value, tgi, vllm in (
            ("Choices that wait for their turn.", scheduler.waiting, "tgi_queue_size", "vllm:num_requests_waiting"),
            ("Choices in the batch.", scheduler.running, "tgi_batch_current_size", "vllm:num_requests_running"),
        ):
            yield _family(tgi, "gauge", about, ({}, value))
            yield _family(vllm, "gauge", about, (model, value))
        held = "that running choices hold."
        yield _family(
            "tgi_batch_current_max_tokens", "gauge", f"KV tokens {held}", ({}, scheduler.tokens_in(pool.held))
        )
        yield _family("vllm:kv_cache_usage_perc", "gauge", f"The pool's share {held}", (model, pool.held / pool.size))
        shape = model | {"block_size": str(BLOCK_TOKENS), "num_gpu_blocks": str(scheduler.pool_tokens // BLOCK_TOKENS)}
        yield _family("vllm:cache_config_info", "gauge", "The KV pool's shape.", (shape, 1))
        blocks = (({"state": state}, getattr(pool, state)) for state in ("free", "cached", "held"))
        yield _family("tokenloom_kv_blocks", "gauge", "The KV pool's blocks.", *blocks)
        slots = (({"state": state}, getattr(scheduler.states, state)) for state in ("free", "cached", "held"))
        yield _family("tokenloom_state_slots", "gauge", "The slots for the states of recurrent layers.", *slots)
        if scheduler.tiles:
            about = "Parts of images that went through the image tower."
            yield _family("tokenloom_image_tiles_encoded", "counter", about, ({}, counts["tiles"]))
        yield _family("tokenloom_shard_restarts", "counter", "Restarts of the shards.", ({}, self._restarts()))
        for name, about, value in (
            ("prompt_tokens", "Prompt tokens.", tokens["prompt"]),
            ("generation_tokens", "Generated tokens.", tokens["generated"]),
            ("prefix_cache_queries", "Prompt tokens looked for in the cache.", tokens["prompt"]),
            ("prefix_cache_hits", "Prompt tokens found in the cache.", tokens["cached"]),
            ("num_preemptions", "Choices that lost their blocks to others.", counts["preemptions"]),
            ("spec_decode_num_draft_tokens", "Draft tokens that were checked.", counts["drafted"]),
            ("spec_decode_num_accepted_tokens", "Draft tokens that were accepted.", counts["accepted"]),
        ):
            yield _family(f"vllm:{name}", "counter", about, (model, value))
        by_reason = ((model | {"finished_reason": reason}, count) for reason, count in self._finishes.items())
        yield _family("vllm:request_success", "counter", "Choices that have ended, by the reason.", *by_reason)
        for name in "time_per_output_token_seconds", "inter_token_latency_seconds":  # vLLM has renamed it.
            yield self._gaps.family(f"vllm:{name}", "Seconds between two tokens of a choice.", model)

    def _loaded_adapters(self) -> Metric:
        """A request never causes a load. So no adapter waits, and a gateway must see no room for one that is absent."""
        names = sorted(name for name in self._adapters if "," not in name)  # It would read as two other names.
        labels = {"max_lora": str(len(names)), "running_lora_adapters": ",".join(names), "waiting_lora_adapters": ""}
        about = "The adapters that are loaded. The value is the time."
        return _family("vllm:lora_requests_info", "gauge", about, (labels, time.time()))

    def _by_tenant(self, tenants: Collection[str]) -> Metric:
        samples = (
            ({"tenant": tenant, "kind": kind}, counts[kind])
            for tenant, counts in self._tokens.items()
            if tenant in tenants
            for kind in ("prompt", "generated")
        )
        return _family("tokenloom_tenant_tokens", "counter", "Tokens, by tenant.", *samples)


def _counts(scheduler: Scheduler) -> dict[str, int]:
    return {
        "preemptions": scheduler.preemptions,
        "drafted": scheduler.draft_tokens,
        "accepted": scheduler.accepted_draft_tokens,
        "tiles": scheduler.tiles.encoded if scheduler.tiles else 0,
    }


class _QuickHistogram:
    """For a value that comes with every token. The library's takes two locks and walks its buckets for each."""

    def __init__(self, bounds: Sequence[float]) -> None:
        self._bounds = [*bounds, float("inf")]
        self._counts = [0] * len(self._bounds)
        self._sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self._sum += value

    def family(self, name: str, about: str, labels: dict[str, str]) -> Metric:
        family = HistogramMetricFamily(name, about, labels=list(labels))
        buckets = zip(map(floatToGoString, self._bounds), accumulate(self._counts), strict=True)
        family.add_metric(list(labels.values()), list(buckets), self._sum)
        return family


class _Fixed(prometheus_client.registry.Collector):
    def __init__(self, families: list[Metric]) -> None:
        self._families = families

    def collect(self) -> list[Metric]:
        return self._families


def _family(name: str, kind: str, about: str, *samples: tuple[dict[str, str], float]) -> Metric:
    family = Metric(name, about, kind)
    for labels, value in samples:
        family.add_sample(f"{name}_total" if kind == "counter" else name, labels, value)
    return family
