"""GPTQ's and AWQ's checkpoints, written from their definitions one code at a time."""

import numpy as np
import torch
import transformers
from safetensors.torch import load_file, save_file

import checkpoints

# Sizes that fill whole words, and little else.
SIZES = checkpoints.LLAMA | {"hidden_size": 144, "intermediate_size": 80, "head_dim": 16}


def words(codes, bits, order=None):
    """Packs each run of codes in a row into a 32-bit word, from the lowest bits up."""
    runs = codes.numpy().astype(np.int64).reshape(len(codes), -1, 32 // bits)
    packed = sum(runs[..., at] << bits * place for place, at in enumerate(order or range(32 // bits)))
    return torch.from_numpy(packed.astype(np.uint32).view(np.int32))


def quantize(weight, bits, group_of):
    """Returns codes as [outputs, inputs], and scales and zero points as [outputs, groups]."""
    groups = [weight[:, group_of == group] for group in range(group_of.max() + 1)]
    low, high = (torch.stack([end(group, 1) for group in groups], 1) for end in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (-low / scales).round().clamp(0, 2**bits - 1)
    zeros[::7, ::2] = 0  # The one that GPTQ's first format cannot store plainly.
    return ((weight / scales[:, group_of]).round() + zeros[:, group_of]).clamp(0, 2**bits - 1), scales, zeros


def save(model, folder, method, bits=4, group_size=32, act_order=None, format=None):
    """Gives `model` the weights that the checkpoint stands for.

    With `act_order`, the inputs' groups are shuffled: "shared" by the modules that read one input, or each its "own".
    """
    checkpoints.save(model, folder)
    tensors = load_file(folder / "model.safetensors")
    for seed, (name, module) in enumerate(model.named_modules()):
        if not isinstance(module, torch.nn.Linear | transformers.Conv1D) or name == "lm_head":
            continue
        weight = module.weight.data.T if isinstance(module, transformers.Conv1D) else module.weight.data
        inputs = weight.shape[1]
        group_of = torch.arange(inputs) // (group_size if group_size > 0 else inputs)
        if act_order:
            generator = torch.Generator().manual_seed(seed if act_order == "own" else inputs)
            group_of = group_of[torch.randperm(inputs, generator=generator)]
        codes, scales, zeros = quantize(weight, bits, group_of)
        weight.copy_((codes - zeros[:, group_of]) * scales[:, group_of])
        if method == "awq":
            order = 0, 2, 4, 6, 1, 3, 5, 7
            parts = {"qweight": words(codes.T, bits, order), "qzeros": words(zeros.T, bits, order)}
        else:
            stored_zeros = words(zeros.T - int(format != "gptq_v2"), bits)
            parts = {"qweight": words(codes, bits).T, "qzeros": stored_zeros, "g_idx": group_of.int()}
            tensors.setdefault(f"{name}.bias", torch.zeros(len(weight)).half())  # As AutoGPTQ did.
        del tensors[f"{name}.weight"]
        tensors |= {f"{name}.{part}": tensor.contiguous() for part, tensor in (parts | {"scales": scales.T}).items()}
    save_file(tensors, folder / "model.safetensors")
    options = {"quant_method": method, "bits": bits, "group_size": group_size}
    options |= {"version": "GEMM"} if method == "awq" else {"desc_act": bool(act_order), "checkpoint_format": format}
    checkpoints.edit_json(folder / "config.json", quantization_config=options)
    return folder
