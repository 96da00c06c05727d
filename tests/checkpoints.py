"""Small checkpoints, made on the spot."""

import json
import shutil
import string

import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from families import WRAPPERS
from servers import GPT2
from tokenloom_model.checkpoints.interface import Stored
from tokenloom_model.checkpoints.safetensors import Safetensors
from tokenloom_model.description import Description
from tokenloom_model.parameters import Source

# No size is a multiple of a vector's width. The vocabulary has rows that stand for no token.
LLAMA = {
    "vocab_size": 401,
    "hidden_size": 78,
    "intermediate_size": 131,
    "num_hidden_layers": 2,
    "num_attention_heads": 6,
    "num_key_value_heads": 2,
    "head_dim": 22,
    "max_position_embeddings": 640,
}
GPT2_SIZES = {"vocab_size": 401, "n_embd": 65, "n_head": 5, "n_layer": 2, "n_inner": 99, "n_positions": 640}
BLOOM = {"vocab_size": 401, "hidden_size": 77, "n_head": 7, "n_layer": 2}
NEOX = {name: size for name, size in LLAMA.items() if name not in ("head_dim", "num_key_value_heads")}
T5 = {
    "vocab_size": 401,
    "d_model": 78,
    "d_kv": 22,
    "d_ff": 131,
    "num_heads": 5,
    "num_layers": 2,
    "num_decoder_layers": 3,
    "relative_attention_num_buckets": 14,
    "relative_attention_max_distance": 50,
    "decoder_start_token_id": 0,
}
BART = {
    "vocab_size": 401,
    "d_model": 105,
    "max_position_embeddings": 640,
    "encoder_layers": 3,
    "encoder_attention_heads": 5,
    "encoder_ffn_dim": 131,
    "decoder_layers": 2,
    "decoder_attention_heads": 7,
    "decoder_ffn_dim": 99,
}
SIZES = {"gpt2": GPT2_SIZES, "gpt_bigcode": GPT2_SIZES, "bloom": BLOOM, "gpt_neox": NEOX, "t5": T5, "bart": BART}
_TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_QWEN_TOWER = {"hidden_size": 8, "intermediate_size": 8, "depth": 1, "num_heads": 1, "out_hidden_size": 78}
TOWERS = {family: {"vision_config": _TOWER} for family in ("gemma3", "gemma4", "kimi_k25", "mistral3")}
TOWERS |= {family: {"vision_config": _QWEN_TOWER} for family in ("qwen3_5", "qwen3_5_moe")}
BOS, EOS = 1, 2
TOKENS = 341  # That `save` gives a model. No row beyond them is ever drawn.
INFILL_TOKENS = ["<fim_prefix>", "<fim_suffix>", "<fim_middle>"]
CHAT_TEMPLATE = (
    "{% for tool in tools or [] %}{{ tool.function.description }}{% endfor %}"
    "{% for message in messages %}<s>{{ message.role }}: {{ message.content }}"
    "{% for call in message.tool_calls %}<call>{{ call.function | tojson }}</call>{% endfor %}</s>{% endfor %}"
    "{% if add_generation_prompt %}<s>assistant: {% endif %}"
)


def sentencepiece_tokenizer(size=0):
    """Like Llama 2's: a space marker, bytes for what has no token, and BOS first. Made-up words fill it to `size`."""
    pieces = ["<unk>", "<s>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.ascii_letters]
    merges = [("▁", letter) for letter in string.ascii_lowercase]
    pieces += map("".join, merges)
    vocabulary = {piece: id for id, piece in enumerate(pieces + [f"▁w{id}" for id in range(len(pieces), size)])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(pieces[:3])
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    tokenizer.post_processor = processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def byte_level_tokenizer():
    merges = [("Ġ", letter) for letter in string.ascii_letters]
    pieces = ["<unk>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet()), *map("".join, merges)]
    tokenizer = Tokenizer(models.BPE({piece: id for id, piece in enumerate(pieces)}, merges))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    return tokenizer


def random_model(family="llama", sizes=None, **options):
    """Every parameter is random: a fresh model's zero biases and unit norms would hide wrong maths."""
    sizes = SIZES.get(family, LLAMA) if sizes is None else sizes
    options = sizes | {"bos_token_id": BOS, "eos_token_id": EOS, "pad_token_id": None} | options
    if family in WRAPPERS:
        options = {"text_config": options | {"model_type": WRAPPERS[family]}, **TOWERS.get(family, {})}
    config = transformers.AutoConfig.for_model(family, **options)
    kind = transformers.AutoModelForSeq2SeqLM if config.is_encoder_decoder else transformers.AutoModelForCausalLM
    kind = transformers.AutoModelForImageTextToText if family in WRAPPERS else kind
    model = kind.from_config(config, attn_implementation="eager", experts_implementation="eager").eval()
    learnt = (entry for entry in model.named_buffers() if entry[0].endswith(("_bias", "layer_scalar")))
    randomise([*model.named_parameters(), *learnt])
    for mixer in (one for one in model.modules() if type(one).__name__ == "NemotronHMamba2Mixer"):
        mixer.time_step_limit = tuple(model.config.time_step_limit)  # transformers 5.17 ignores the config's.
    return model


def randomise(tensors, seed=0):
    generator = torch.Generator().manual_seed(seed)
    for name, tensor in tensors:
        mean = 1.0 if tensor.dim() == 1 and name.endswith(("weight", "scale", "scalar")) else 0.0
        tensor.data.normal_(mean, 0.17, generator=generator)


def save(model, folder, byte_level=False, **options):
    if model.config.model_type == "kimi_k25":  # In its original format, the text's layers would get the tower's name.
        options["save_original_format"] = False
    model.save_pretrained(folder, **options)
    # transformers reads a Qwen2 model's vocabulary as byte-level, whatever its files say.
    make_tokenizer = (
        byte_level_tokenizer if byte_level or model.config.model_type == "qwen2" else sentencepiece_tokenizer
    )
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=make_tokenizer(), bos_token="<s>", eos_token="</s>", unk_token="<unk>"
    )
    tokenizer.add_tokens(INFILL_TOKENS, special_tokens=True)
    tokenizer.chat_template = CHAT_TEMPLATE
    tokenizer.save_pretrained(folder)
    return folder


def scripted(successors, **options):
    """A model that follows each key of `successors` with its value."""
    width = 2 * (len(successors) // 2 + 2)
    config = transformers.GPT2Config(n_embd=width, n_head=2, n_layer=1, tie_word_embeddings=False, **options)
    model = transformers.GPT2LMHeadModel(config).requires_grad_(False)
    for parameter in model.parameters():
        parameter.zero_()
    model.transformer.ln_f.weight += 1
    for feature, (token, successor) in enumerate(successors.items()):
        model.transformer.wte.weight[token, feature] = 1
        model.lm_head.weight[successor, feature] = 10
    return model


def save_scripted(folder, successors):
    """With GPT-2's tokenizer."""
    scripted(successors).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(GPT2).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "edited")
    (folder / "edited").replace(folder / "model.safetensors")


def trained(base, folder, factor=1.5):
    """A copy of a Llama, whose keys are others."""
    shutil.copytree(base, folder)
    edit_tensors(folder, lambda tensors: tensors["model.layers.0.self_attn.k_proj.weight"].mul_(factor))
    return folder


def unstored(architecture):
    """A description of a model too large to save, for what needs only its sizes."""
    tensors = {one.name: Stored(one.shape, "bfloat16") for one in architecture.parameters()}
    return Description(architecture, Safetensors(tensors, {}), {name: Source(name) for name in tensors})
