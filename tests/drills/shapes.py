"""Checkpoints with random weights, in the shapes of real models."""

import itertools
import json
from dataclasses import replace

import torch
import transformers
from safetensors.torch import save_file

import checkpoints
from tokenloom_cli.loading import model
from tokenloom_common.settings import Settings

_LLAMA_3 = {
    "vocab_size": 128_256,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "max_position_embeddings": 32768,
}
_TINY = {"vocab_size": 400, "num_attention_heads": 2, "num_key_value_heads": 1, "max_position_embeddings": 128}
SHAPES = {
    "1B": _LLAMA_3
    | {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "tie_word_embeddings": True},
    "8B": _LLAMA_3 | {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32},
    "tiny": _TINY | {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "tie_word_embeddings": True},
    "small": _TINY | {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 1},
}


def config(shape, **changes):
    return transformers.LlamaConfig(
        **SHAPES[shape] | changes, bos_token_id=checkpoints.BOS, eos_token_id=checkpoints.EOS
    )


def sizes(shape):
    """The weights that every token multiplies, and those of the head."""
    one = config(shape)
    heads = 2 * (one.num_attention_heads + one.num_key_value_heads)
    layer = one.hidden_size * (heads * one.head_dim + 3 * one.intermediate_size)
    return one.num_hidden_layers * layer, one.vocab_size * one.hidden_size


def description(shape, work, dtype, device, **settings):
    """Every layer reads the first one's tensors, so it is quick to make."""
    folder, whole = checkpoint(shape, work, dtype, device, num_hidden_layers=1), config(shape).num_hidden_layers
    one = model.load(folder, Settings(str(folder), **settings)).form
    architecture = replace(one.architecture, layers=one.architecture.layers * whole)
    first = {name[2:]: source for name, source in one.sources.items() if name.startswith("0.")}
    sources = {f"{at}.{name}": source for at in range(whole) for name, source in first.items()}
    return replace(one, architecture=architecture, sources=one.sources | sources)


def checkpoint(shape, work, dtype, device, **changes):
    """Made once. It has many files, so that the server can hash them side by side."""
    folder, own = work / "-".join([shape, *changes]), config(shape, **changes)
    if (folder / "config.json").exists():
        return folder
    folder.mkdir(exist_ok=True)
    with torch.device("meta"):
        parameters = list(transformers.LlamaForCausalLM(own).named_parameters())
    files = {}
    for at in range(0, len(parameters), 9):
        tensors = {
            name: torch.empty(one.shape, dtype=dtype, device=device).normal_(float(one.dim() == 1), 0.02).cpu()
            for name, one in parameters[at : at + 9]
        }
        save_file(tensors, folder / (file := f"model-{at:05}.safetensors"), {"format": "pt"})
        files |= dict(zip(tensors, itertools.repeat(file)))
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    tokenizer = checkpoints.sentencepiece_tokenizer(config(shape).vocab_size)
    transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, eos_token="</s>").save_pretrained(folder)
    own.save_pretrained(folder)
    return folder
