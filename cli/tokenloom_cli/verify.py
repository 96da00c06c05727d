"""`launcher verify`: checks a served model against transformers, and against itself."""

import random
import signal
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import grpc
import torch
import transformers
from rich.console import Console
from rich.table import Table

from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import generation_pb2_grpc as pb_grpc
from tokenloom_cli import serve
from tokenloom_cli.settings import Dtype, Settings
from tokenloom_common.errors import FatalError, one_line

_TEXTS = (
    "The ferry left at dawn with forty passengers, two goats and a piano. By noon the wind had turned, and the "
    "captain, who had crossed that water a thousand times, began to look for a harbour.",
    "def median(values):\n    ordered = sorted(values)\n    middle = len(ordered) // 2\n    return ordered[middle]\n",
    "Zürich liegt 408 m über dem Meer. 東京は日本の首都です。 ¿Cuánto es 17 × 23? Son 391. 😀",
    " ".join(f"On day {day}, the mill ground {day * 7 % 23} sacks." for day in range(1, 25)),
)
_NEW_TOKENS = 16
_LONGEST = 512
_CROWD = 16
_FP32_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Check:
    name: str
    found: str
    allowed: str
    passed: bool


@dataclass(frozen=True)
class _Case:
    source: list[int]  # Empty but for an encoder-decoder, as is what its decoder starts from.
    start: list[int]
    tokens: list[pb.Token]


def verify(settings: Settings) -> bool:
    """`settings.num_shard` is the most shards to try."""
    snapshot, model = serve.read_model(replace(settings, num_shard=1))
    size, decoder_start = model.footprint, list(model.text.decoder_start)
    total = min(_LONGEST, size.context)
    base = replace(settings, num_shard=1, port=0, grpc_port=0, max_total_tokens=total, max_batch_total_tokens=8 * total)
    common: dict[str, Any] = {
        "max_new_tokens": _NEW_TOKENS,
        "truncate": total - _NEW_TOKENS,
        "ignore_eos": True,
        "logprobs": True,
        "prompt_logprobs": not decoder_start,
    }
    probes = [
        pb.GenerateRequest(prompt=text, temperature=seed % 2, seed=seed, **common) for seed, text in enumerate(_TEXTS)
    ]

    checks = []
    with _server(base) as stub:
        features = stub.Info(pb.InfoRequest()).features
        exact, fallback = "exact" in features, "fallback" in features
        if decoder_start:  # A reply does not repeat its source, so these are sent as the ids that the oracle will get.
            for probe in probes:
                ids = stub.Tokenize(pb.TokenizeRequest(text=probe.prompt)).token_ids
                probe.prompt_token_ids.ids[:] = ids[-probe.truncate :]
        alone = [stub.Generate(probe) for probe in probes]
        if exact:
            checks.append(_same("Bits in a batch", _in_a_crowd(stub, probes), alone))
    for shards in range(2, min(settings.num_shard, size.heads) + 1) if exact else ():
        with _server(replace(base, num_shard=shards, max_batch_prefill_tokens=37)) as stub:
            checks.append(_same(f"Bits on {shards} shards", _in_a_crowd(stub, probes), alone))
    cases = [
        _Case(list(probe.prompt_token_ids.ids), decoder_start, _tokens(response))
        for probe, response in zip(probes, alone, strict=True)
    ]
    checks.insert(0, _accuracy(snapshot.folder, model.dtype, cases, settings.trust_remote_code, fallback))

    table = Table("Check", "Found", "Allowed", "Result")
    for check in checks:
        table.add_row(check.name, check.found, check.allowed, "pass" if check.passed else "[red]MISS")
    if not exact:
        table.add_row("Bits", "this backend is not exact", "", "skipped")
    Console().print(table)
    return all(check.passed for check in checks)


@contextmanager
def _server(settings: Settings) -> Iterator[pb_grpc.TextGenerationStub]:
    with serve.started(replace(settings, max_restarts=0)) as running:
        signal.signal(signal.SIGTERM, signal.getsignal(signal.SIGINT))  # There are no callers to wait for.
        assert running.bound
        done = threading.Event()

        def watch() -> None:
            with suppress(FatalError):  # The open request fails too.
                running.supervisor.watch(until=done.is_set)

        (watcher := threading.Thread(target=watch)).start()
        try:
            with grpc.insecure_channel(running.bound.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel:
                yield pb_grpc.TextGenerationStub(channel)
        except grpc.RpcError as error:
            raise FatalError(f"a request failed with --num-shard {settings.num_shard}: {error.details()}") from None
        finally:
            done.set()
            watcher.join()


def _in_a_crowd(stub: pb_grpc.TextGenerationStub, probes: list[pb.GenerateRequest]) -> Sequence[pb.GenerateResponse]:
    rng = random.Random(0)
    others = [
        pb.GenerateRequest(prompt=_TEXTS[0], truncate=rng.randint(4, 20), max_new_tokens=rng.randint(1, _NEW_TOKENS))
        for _ in range(_CROWD)
    ]
    responses: Sequence[pb.GenerateResponse] = stub.GenerateBatch(
        pb.GenerateBatchRequest(requests=others + probes)
    ).responses
    return responses[_CROWD:]


def _tokens(response: pb.GenerateResponse) -> list[pb.Token]:
    return [*response.prompt_logprobs, *response.choices[0].tokens]


def _same(name: str, responses: Sequence[pb.GenerateResponse], expected: Sequence[pb.GenerateResponse]) -> Check:
    found, wanted = (
        [token.SerializeToString() for one in side for token in _tokens(one)] for side in (responses, expected)
    )
    differing = sum(ours != theirs for ours, theirs in zip(found, wanted, strict=True))
    return Check(name, f"{differing} of {len(wanted)} tokens differ", "none", differing == 0)


def _accuracy(folder: Path, dtype: Dtype, cases: list[_Case], trust_remote_code: bool, fallback: bool) -> Check:
    right = _oracle_logprobs(folder, torch.float32, cases, trust_remote_code)
    served = [token.logprob for case in cases for token in case.tokens if token.HasField("logprob")]
    errors = (torch.tensor(served) - right).abs()
    if dtype is Dtype.float32:
        name, found, allowed = "Largest logprob error", float(errors.max()), _FP32_TOLERANCE
    else:
        # No fixed bound suits every model in half precision, so the bound is what transformers itself achieves.
        own = (_oracle_logprobs(folder, getattr(torch, dtype), cases, trust_remote_code) - right).abs()
        name, found, allowed = f"Mean logprob error in {dtype}", float(errors.mean()), float(own.mean())
        if fallback:  # It is transformers, with other rounding, so at the same bound it would miss half of the time.
            allowed *= 2
    return Check(name, f"{found:.1e}", f"{allowed:.1e}", found <= allowed)


@torch.no_grad()
def _oracle_logprobs(folder: Path, dtype: torch.dtype, cases: list[_Case], trust_remote_code: bool) -> torch.Tensor:
    transformers.logging.disable_progress_bar()
    kind = transformers.AutoModelForSeq2SeqLM if cases[0].source else transformers.AutoModelForCausalLM
    plain: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    try:
        model = kind.from_pretrained(folder, dtype=dtype, trust_remote_code=trust_remote_code, **plain)
    except Exception as error:  # transformers raises errors of many kinds.
        raise FatalError(f"transformers cannot load {folder} to compare with: {one_line(error)}") from None
    values = []
    for case in cases:
        ids = torch.tensor([case.start + [token.id for token in case.tokens]])
        output = model(torch.tensor([case.source]), decoder_input_ids=ids) if case.source else model(ids)
        chosen = output.logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        values.append(chosen[max(0, len(case.start) - 1) :])
    return torch.cat(values)
