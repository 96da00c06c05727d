"""The checks of a model that generates."""

import random
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from tokenloom.v1 import generation_pb2 as pb
from tokenloom.v1 import generation_pb2_grpc as pb_grpc
from tokenloom_cli.loading.model import Model
from tokenloom_cli.serve.plan import read_model
from tokenloom_cli.verify import images, quality
from tokenloom_cli.verify.accuracy import Case, accuracy
from tokenloom_cli.verify.token_ids import token_ids
from tokenloom_cli.verify.trial import NOT_EXACT, TEXTS, Check, trial_server
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import KvCacheDtype, Settings

_NEW_TOKENS = 16
_LONGEST = 512
_CROWD = 16


def checks_of(
    settings: Settings, folder: Path, model: Model, text_file: Path | None, unquantized: str | None
) -> list[Check]:
    text, at_load = quality.read_text(text_file), bool(settings.quantize and settings.quantize.bits)
    if unquantized and (at_load or not model.quantization):
        raise FatalError("--unquantized is for a quantized checkpoint, and names the model that it was made from")
    at_load |= settings.int8_cache
    size, decoder_start = model.footprint, list(model.text.decoder_start)
    sees = bool(model.text.images and model.text.chat_template and settings.max_image_tokens)
    total = min(_LONGEST + sees * settings.max_image_tokens, size.context)
    base = replace(
        settings,
        num_shard=1,
        port=0,
        grpc_port=0,
        max_total_tokens=total,
        max_batch_total_tokens=total + 7 * min(total, _LONGEST),
    )
    common: dict[str, Any] = {
        "max_new_tokens": _NEW_TOKENS,
        "truncate": min(total, _LONGEST) - _NEW_TOKENS,
        "ignore_eos": True,
        "logprobs": True,
        "prompt_logprobs": not decoder_start,
    }
    probes = [
        pb.GenerateRequest(prompt=text, temperature=seed % 2, seed=seed, **common) for seed, text in enumerate(TEXTS)
    ]

    probes += [images.probe(_NEW_TOKENS)] if sees else []

    with trial_server(base) as stub:
        checks = [token_ids(stub, folder)]
        exact = "exact" in stub.Info(pb.InfoRequest()).features
        if decoder_start:  # A reply does not repeat its source, so these are sent as the ids that the oracle will get.
            for probe in probes:
                ids = stub.Tokenize(pb.TokenizeRequest(text=probe.prompt)).token_ids
                probe.prompt_token_ids.ids[:] = ids[-probe.truncate :]
        alone = [stub.Generate(probe) for probe in probes]
        if exact:
            checks.append(_same("Bits in a batch", _in_a_crowd(stub, probes), alone))
        passages = (
            quality.passages(stub, text) if (at_load or model.quantization or text_file) and not decoder_start else []
        )
        scores = quality.score(stub, passages)
    for shards in range(2, min(settings.shards, size.heads) + 1) if exact else ():
        with trial_server(replace(base, num_shard=shards, max_batch_prefill_tokens=max(37, size.least_step))) as stub:
            checks.append(_same(f"Bits on {shards} shards", _in_a_crowd(stub, probes), alone))

    original = None
    if at_load or unquantized:
        base = replace(base, quantize=None, kv_cache_dtype=KvCacheDtype.auto)
        with trial_server(replace(base, model_id=unquantized, revision=None) if unquantized else base) as stub:
            original = quality.score(stub, passages)
            if at_load and not unquantized:  # transformers rounds nothing so, so it judges the unrounded model.
                alone, model = [stub.Generate(probe) for probe in probes], read_model(base)[1]
    cases = [
        Case(list(probe.prompt_token_ids.ids), decoder_start, _tokens(response))
        for probe, response in zip(probes, alone, strict=True)
        if not probe.HasField("chat")
    ]
    checks.insert(1, accuracy(folder, model, cases, settings.trust_remote_code))
    checks += images.checks_of(folder, model, alone[-1], settings) if sees else []
    checks += quality.report(scores, original, quantized=at_load or bool(model.quantization))
    return checks if exact else [*checks, NOT_EXACT]


def _in_a_crowd(stub: pb_grpc.TextGenerationStub, probes: list[pb.GenerateRequest]) -> Sequence[pb.GenerateResponse]:
    rng = random.Random(0)
    others = [
        pb.GenerateRequest(prompt=TEXTS[0], truncate=rng.randint(4, 20), max_new_tokens=rng.randint(1, _NEW_TOKENS))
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
