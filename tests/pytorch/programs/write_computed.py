"""Writes tiny models with adapters or quantised weights, and what their own libraries make of them.

Each case is a folder with `base`, perhaps `adapter`, and `expected.safetensors`.
"""

import json
import sys
from pathlib import Path

import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs
from compressed_tensors.quantization.lifecycle.forward import dequantize
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

ROOT = Path(sys.argv[1])
torch.manual_seed(0)


def llama(**fields):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "vocab_size": 64, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=4, **sizes, **fields)
    return transformers.LlamaForCausalLM(config)


def gpt2():
    config = transformers.GPT2Config(n_embd=32, n_layer=2, n_head=4, vocab_size=64, n_positions=8)
    return transformers.GPT2LMHeadModel(config)


def write_expected(case, tensors):
    copies = {name: tensor.contiguous().clone() for name, tensor in tensors.items()}
    save_file(copies, ROOT / case / "expected.safetensors")


def merge(case, model, **fields):
    base, adapter = ROOT / case / "base", ROOT / case / "adapter"
    model.save_pretrained(base)
    tuned = get_peft_model(model, LoraConfig(r=4, lora_alpha=6, task_type="CAUSAL_LM", **fields))
    for parameter in tuned.parameters():
        if parameter.requires_grad:
            torch.nn.init.normal_(parameter, std=0.1)
    tuned.save_pretrained(adapter)
    reopened = PeftModel.from_pretrained(type(model).from_pretrained(base), adapter)
    write_expected(case, reopened.merge_and_unload().state_dict())


def write_quantised(case, tensors, config, expected):
    (ROOT / case / "base").mkdir(parents=True)
    save_file(tensors, ROOT / case / "base/model.safetensors")
    (ROOT / case / "base/config.json").write_text(json.dumps(config))
    write_expected(case, expected)


def compress(case, dtype, counts, **fields):
    kind = "float" if dtype.is_floating_point else "int"
    arguments = QuantizationArgs(num_bits=8, type=kind, **fields)
    weight = (torch.randn(40, 96) * 30).to(dtype)
    scale = torch.rand(counts) / 100
    groups = {"group_0": {"weights": arguments.model_dump(mode="json")}}
    scheme = {"quant_method": "compressed-tensors", "config_groups": groups}
    config = {"quantization_config": scheme}
    expected = {"q.weight": dequantize(weight, scale, args=arguments)}
    write_quantised(case, {"q.weight": weight, "q.weight_scale": scale}, config, expected)


merge("plain", llama(), target_modules="all-linear")
merge(
    "patterns",
    llama(),
    target_modules=["q_proj", "up_proj", "embed_tokens", "lm_head"],
    use_rslora=True,
    rank_pattern={"up_proj": 2, "^model.layers.1.self_attn.q_proj": 7},
    alpha_pattern={r"layers\.0\..*": 3, "proj": 100},
)
merge(
    "whole",
    llama(attention_bias=True),
    target_modules=["v_proj"],
    modules_to_save=["norm", "lm_head"],
    lora_bias=True,
    bias="all",
)
tied = {"tie_word_embeddings": True}
merge("tied", llama(**tied), target_modules=["v_proj"], modules_to_save=["embed_tokens"])
merge("tied_head", llama(**tied), target_modules=["v_proj"], modules_to_save=["lm_head"])
merge("tied_embedding", llama(**tied), target_modules=["embed_tokens"])
merge("tied_update", llama(**tied), target_modules=["lm_head"])
# PEFT finds out by itself that these layers are transposed.
merge("gpt2", gpt2(), target_modules=["c_attn", "c_proj"], fan_in_fan_out=False)
# The published file lacks the prefix.
file = ROOT / "gpt2/base/model.safetensors"
stripped = {name.removeprefix("transformer."): x.clone() for name, x in load_file(file).items()}
save_file(stripped, file)

compress("tensor", torch.float8_e4m3fn, (1,), strategy="tensor")
compress("channel", torch.int8, (40, 1), strategy="channel")
compress("group", torch.int8, (40, 3), strategy="group", group_size=32)
compress("block", torch.float8_e4m3fn, (3, 2), strategy="block", block_structure=[16, 64])

blocks = torch.randint(256, (2, 8, 3, 16), dtype=torch.uint8)
scales = torch.randint(110, 140, (2, 8, 3), dtype=torch.uint8)
write_quantised(
    "mxfp4",
    {"experts.down_proj_blocks": blocks, "experts.down_proj_scales": scales},
    {"model_type": "gpt_oss", "quantization_config": {"quant_method": "mxfp4"}},
    {"experts.down_proj": convert_moe_packed_tensors(blocks, scales).float()},
)
