"""`launcher verify`: checks a served model against transformers, and against itself."""

import random
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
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


def verify(settings: Settings) -> bool:
    """`settings.num_shard` is the most shards to try."""
    snapshot, model = serve.read_model(settings)
    architecture = model.description.architecture
    total = min(_LONGEST, architecture.context)
    base = replace(settings, num_shard=1, port=0, grpc_port=0, max_total_tokens=total, max_batch_total_tokens=8 * total)
    common: dict[str, Any] = {
        "max_new_tokens": _NEW_TOKENS,
        "truncate": total - _NEW_TOKENS,
        "ignore_eos": True,
        "logprobs": True,
    }
    probes = [
        pb.GenerateRequest(prompt=text, prompt_logprobs=True, temperature=seed % 2, seed=seed, **common)
        for seed, text in enumerate(_TEXTS)
    ]

    with _server(base) as stub:
        alone = [stub.Generate(probe) for probe in probes]
        checks = [_same("Bits in a batch", _in_a_crowd(stub, probes), alone)]
    for shards in range(2, min(settings.num_shard, architecture.heads) + 1):
        with _server(replace(base, num_shard=shards, max_batch_prefill_tokens=37)) as stub:
            checks.append(_same(f"Bits on {shards} shards", _in_a_crowd(stub, probes), alone))
    checks.insert(0, _accuracy(snapshot.folder, model.dtype, alone))

    table = Table("Check", "Found", "Allowed", "Result")
    for check in checks:
        table.add_row(check.name, check.found, check.allowed, "pass" if check.passed else "[red]MISS")
    Console().print(table)
    return all(check.passed for check in checks)


@contextmanager
def _server(settings: Settings) -> Iterator[pb_grpc.TextGenerationStub]:
    with (
        serve.started(settings) as (_, bound),
        grpc.insecure_channel(bound.grpc_address, [("grpc.enable_http_proxy", 0)]) as channel,
    ):
        try:
            yield pb_grpc.TextGenerationStub(channel)
        except grpc.RpcError as error:
            raise FatalError(f"a request failed with --num-shard {settings.num_shard}: {error.details()}") from None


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


def _accuracy(folder: Path, dtype: Dtype, responses: list[pb.GenerateResponse]) -> Check:
    sequences = [[token.id for token in _tokens(response)] for response in responses]
    right = _oracle_logprobs(folder, torch.float32, sequences)
    errors = (torch.tensor([token.logprob for response in responses for token in _tokens(response)[1:]]) - right).abs()
    if dtype is Dtype.float32:
        name, found, allowed = "Largest logprob error", float(errors.max()), _FP32_TOLERANCE
    else:
        # No fixed bound suits every model in half precision, so the bound is what transformers itself achieves.
        own = (_oracle_logprobs(folder, getattr(torch, dtype), sequences) - right).abs()
        name, found, allowed = f"Mean logprob error in {dtype}", float(errors.mean()), float(own.mean())
    return Check(name, f"{found:.1e}", f"{allowed:.1e}", found <= allowed)


@torch.no_grad()
def _oracle_logprobs(folder: Path, dtype: torch.dtype, sequences: list[list[int]]) -> torch.Tensor:
    transformers.logging.disable_progress_bar()
    try:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=dtype, attn_implementation="eager", experts_implementation="eager", trust_remote_code=False
        )
    except Exception as error:  # transformers raises errors of many kinds.
        raise FatalError(f"transformers cannot load {folder} to compare with: {one_line(error)}") from None
    rows = (
        model(torch.tensor([ids])).logits[0].float().log_softmax(-1)[range(len(ids) - 1), ids[1:]] for ids in sequences
    )
    return torch.cat(list(rows))
