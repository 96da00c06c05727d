"""A server's logprobs against those of transformers."""

import json
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import torch
import transformers
from loguru import logger
from safetensors.torch import save_file
from torch import Tensor

from tokenloom.v1 import generation_pb2 as pb
from tokenloom_cli.loading.model import Model
from tokenloom_cli.verify.trial import Check
from tokenloom_common.errors import FatalError, one_line
from tokenloom_common.settings import Dtype
from tokenloom_model.checkpoints import model_folder
from tokenloom_model.checkpoints.codes import GROUP
from tokenloom_server.backends.quantized import Quantized
from tokenloom_server.config import Fallback
from tokenloom_server.weights import as_tensor

_FP32_TOLERANCE = 1e-3


@dataclass(frozen=True)
class Case:
    source: list[int]  # Empty but for an encoder-decoder, as is what its decoder starts from.
    start: list[int]
    tokens: list[pb.Token]


def accuracy(original: Path, model: Model, cases: list[Case], trust_remote_code: bool) -> Check:
    served = torch.tensor([token.logprob for case in cases for token in case.tokens if token.HasField("logprob")])
    with unquantized(original, model) as folder:
        return compare(
            "logprob error",
            served,
            model,
            lambda dtype: load(folder, dtype, trust_remote_code),
            lambda oracle: _logprobs(oracle, cases),
        )


def compare(
    what: str, served: Tensor, model: Model, oracle_in: Callable[[torch.dtype], Any], run: Callable[[Any], Tensor]
) -> Check:
    """`run` gives an oracle's values for those that were served."""
    logger.info(f"Running transformers for the {what}. In half precision, some processors need many minutes")
    right = run(oracle_in(torch.float32))
    errors = (served - right).abs()
    if model.dtype is Dtype.float32 and not model.quantization:
        name, found, allowed = f"Largest {what}", float(errors.max()), _FP32_TOLERANCE
    else:
        # No fixed bound suits every model, so the bound is what transformers itself achieves at this precision.
        oracle = oracle_in(getattr(torch, model.dtype))
        if model.quantization:
            round_inputs(oracle)
        name, found = f"Mean {what} in {model.quantization or model.dtype}", float(errors.mean())
        allowed = float((run(oracle) - right).abs().mean())
        # These two err for the same reasons as the oracle, so at the same bound they would miss half of the time.
        allowed *= 2 if model.quantization or isinstance(model.form, Fallback) else 1
    return Check(name, f"{found:.1e}", f"{allowed:.1e}", found <= allowed)


def round_inputs(oracle: torch.nn.Module) -> None:
    """Make each projection round its inputs to 8 bits in groups, as the integer kernels do."""

    def rounded(_: object, arguments: tuple[Tensor]) -> Tensor:
        (x,) = arguments
        groups = torch.nn.functional.pad(x.float(), (0, -x.shape[-1] % GROUP)).view(*x.shape[:-1], -1, GROUP)
        magnitudes = torch.cat([groups, groups[..., ::2] + groups[..., 1::2]], -1).abs()
        scales = magnitudes.amax(-1, keepdim=True).clamp(min=1e-30) / 127
        return ((groups / scales).round() * scales).flatten(-2)[..., : x.shape[-1]].to(x.dtype)

    for name, module in oracle.named_modules():
        if isinstance(module, torch.nn.Linear | transformers.Conv1D) and "." in name:  # The head has no dot.
            module.register_forward_pre_hook(rounded)


@contextmanager
def unquantized(folder: Path, model: Model) -> Iterator[Path]:
    """transformers needs further packages for quantized safetensors, so it gets a copy with the weights written out."""
    checkpoint = model.checkpoint
    if isinstance(model.form, Fallback) or not checkpoint.quantization or folder.is_file():
        yield folder
        return
    tensors = {}
    for name, (shape, _, format) in checkpoint.tensors.items():
        if format:
            indices = range(shape[0]) if len(shape) == 3 else [0]
            weight = torch.stack(
                [Quantized.of(checkpoint.codes(name, np.arange(shape[-2]), at)).values() for at in indices]
            )
            transposed = model.model_type == ("gpt_oss" if len(shape) == 3 else "gpt2")
            weight = weight.view(shape)
            tensors[name] = weight.mT.contiguous() if transposed and not name.startswith("lm_head") else weight
        else:
            tensors[name] = as_tensor(checkpoint.values(name))
    config = {name: value for name, value in model_folder.read_config(folder).items() if name != "quantization_config"}
    config.get("text_config", {}).pop("quantization_config", None)
    with TemporaryDirectory() as copy:
        save_file(tensors, Path(copy, model_folder.SAFETENSORS))
        tensors.clear()
        Path(copy, "config.json").write_text(json.dumps(config))
        yield Path(copy)


def load(path: Path, dtype: torch.dtype, trust_remote_code: bool, kind: Any = None) -> Any:
    """`kind` is one of transformers' Auto classes. By default, the one that generates."""
    transformers.logging.disable_progress_bar()
    plain: dict[str, Any] = {"attn_implementation": "eager", "experts_implementation": "eager"}
    folder, file = (path.parent, {"gguf_file": path.name}) if path.is_file() else (path, {})
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code, **file)
        kind = kind or (
            transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
        )
        if type(config) not in kind._model_mapping:
            kind = transformers.AutoModelForImageTextToText if hasattr(config, "vision_config") else kind
        return kind.from_pretrained(folder, dtype=dtype, trust_remote_code=trust_remote_code, **plain | file)
    except Exception as error:  # transformers raises errors of many kinds.
        raise FatalError(f"transformers cannot load {path} to compare with: {one_line(error)}") from None


@torch.no_grad()
def _logprobs(oracle: Any, cases: list[Case]) -> Tensor:
    values = []
    for case in cases:
        ids = torch.tensor([case.start + [token.id for token in case.tokens]])
        output = oracle(torch.tensor([case.source]), decoder_input_ids=ids) if case.source else oracle(ids)
        chosen = output.logits[0, :-1].float().log_softmax(-1).gather(1, ids[0, 1:, None])[:, 0]
        values.append(chosen[max(0, len(case.start) - 1) :])
    return torch.cat(values)
