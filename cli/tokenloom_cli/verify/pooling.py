"""The checks of a model that embeds, reranks or classifies."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

from tokenloom.v1 import encoding_pb2 as pb
from tokenloom.v1 import generation_pb2
from tokenloom_cli.loading.model import Model
from tokenloom_cli.loading.pooling import MODULES
from tokenloom_cli.serve.plan import read_model
from tokenloom_cli.verify import accuracy
from tokenloom_cli.verify.token_ids import token_ids
from tokenloom_cli.verify.trial import NOT_EXACT, TEXTS, Check, Stub, trial_server
from tokenloom_common.errors import FatalError
from tokenloom_common.settings import KvCacheDtype, Settings

_QUERY = "Where did the ferry go?"
_LONGEST = 512


def checks_of(settings: Settings, folder: Path, model: Model) -> list[Check]:
    assert model.text.pooling
    task, longest = model.text.pooling.tasks[0], min(_LONGEST, model.footprint.context)
    base = replace(settings, num_shard=1, port=0, grpc_port=0, max_total_tokens=longest)
    with trial_server(base) as stub:
        checks, alone = [token_ids(stub, folder)], _alone(stub, task)
        exact = "exact" in stub.Info(generation_pb2.InfoRequest()).features
        checks.append(_same("Bits in a batch", stub, task, alone) if exact else NOT_EXACT)
    for shards in range(2, min(settings.shards, model.footprint.heads) + 1) if exact else ():
        with trial_server(replace(base, num_shard=shards)) as stub:
            checks.append(_same(f"Bits on {shards} shards", stub, task, alone))
    if (settings.quantize and settings.quantize.bits) or settings.int8_cache:  # The oracle rounds nothing so.
        with trial_server(base := replace(base, quantize=None, kv_cache_dtype=KvCacheDtype.auto)) as stub:
            rounded, alone, model = alone, _alone(stub, task), read_model(base)[1]
        checks.append(Check("Change by quantization", f"{(rounded - alone).norm() / alone.norm():.2%} of the length"))
    checks.insert(1, _accuracy(folder, model, task, longest, alone, settings.trust_remote_code))
    return checks


def _outputs(stub: Stub, task: str, texts: Sequence[str]) -> Tensor:
    options, inputs = pb.InputOptions(truncate=True), [pb.Input(text=text) for text in texts]
    if task == "embed":
        return torch.tensor(
            [one.values for one in stub.Embed(pb.EmbedRequest(inputs=inputs, options=options)).embeddings]
        )
    if task == "classify":
        return torch.tensor(
            [one.logits for one in stub.Classify(pb.ClassifyRequest(inputs=inputs, options=options)).results]
        )
    ranked = stub.Rerank(pb.RerankRequest(query=_QUERY, documents=texts, options=options)).results
    return torch.tensor([[one.logit] for one in sorted(ranked, key=lambda one: one.index)])


def _alone(stub: Stub, task: str) -> Tensor:
    return torch.cat([_outputs(stub, task, [text]) for text in TEXTS])


def _same(name: str, stub: Stub, task: str, alone: Tensor) -> Check:
    others = [TEXTS[0][:end] for end in range(9, 150, 9)]
    differing = int((_outputs(stub, task, [*others, *TEXTS])[len(others) :] != alone).sum())
    return Check(name, f"{differing} of {alone.numel()} values differ", "none", differing == 0)


def _accuracy(folder: Path, model: Model, task: str, longest: int, served: Tensor, trusts: bool) -> Check:
    inputs = [(_QUERY, text) if task == "rerank" else (text,) for text in TEXTS]
    if task != "embed" and not (folder / MODULES).exists():
        tokenizer = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=trusts)
        encoded = [tokenizer(*one, truncation=True, max_length=longest, return_tensors="pt") for one in inputs]
        kind = transformers.AutoModelForSequenceClassification
        with accuracy.unquantized(folder, model) as plain, torch.no_grad():
            return accuracy.compare(
                "logit error",
                served,
                model,
                lambda dtype: accuracy.load(plain, dtype, trusts, kind),
                lambda oracle: torch.cat([oracle(**one).logits for one in encoded]),
            )
    try:
        from sentence_transformers import CrossEncoder, SentenceTransformer
    except ImportError:
        raise FatalError(
            "this model is compared with sentence-transformers; run: pip install sentence-transformers"
        ) from None

    def load(dtype: torch.dtype) -> Any:
        kind: Any = SentenceTransformer if task == "embed" else CrossEncoder
        oracle = kind(str(folder), device="cpu", trust_remote_code=trusts, model_kwargs={"dtype": dtype})
        oracle.max_seq_length = longest
        return oracle

    def run(oracle: Any) -> Tensor:
        if task == "embed":
            return torch.tensor(oracle.encode(list(TEXTS), batch_size=1))
        texts = inputs if task == "rerank" else list(TEXTS)
        return torch.tensor(oracle.predict(texts, batch_size=1, activation_fn=torch.nn.Identity())).view_as(served)

    return accuracy.compare("error in a vector" if task == "embed" else "logit error", served, model, load, run)
