"""Tiny random models, stored as their makers store the real ones: with towers, unused tensors and side files.

The names of tensors and the processors' classes are those of the published checkpoints.
"""

import json
import re
from pathlib import Path

import tiny
import torch
import transformers
from safetensors.torch import load_file, save_file

_TEXT = {
    "vocab_size": len(tiny.VOCABULARY),
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "head_dim": 16,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
    "pad_token_id": None,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
_PATCHES = {"image_size": 8, "patch_size": 4}
_HYBRID = {
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "rope_parameters": {"rope_type": "default", "partial_rotary_factor": 0.5, "mrope_section": [2, 1, 1]},
    "mtp_num_hidden_layers": 1,
}
_EXPERTS = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 8,
    "shared_expert_intermediate_size": 8,
}
_QWEN_TOWER = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 32}
_QWEN_TOWER |= {"patch_size": 4, "num_position_embeddings": 16}
_TIED = {"tie_word_embeddings": True}
_UNTIED = {"tie_word_embeddings": False}
_CONFIGS = {
    "qwen3_5": {"text_config": _TEXT | _HYBRID | _TIED, "vision_config": _QWEN_TOWER} | _TIED,
    "qwen3_5_moe": {"text_config": _TEXT | _HYBRID | _EXPERTS, "vision_config": _QWEN_TOWER},
    "gemma3": {"text_config": _TEXT, "vision_config": _TOWER | _PATCHES, "mm_tokens_per_image": 4},
    "gemma4": {
        "text_config": _TEXT | tiny.FAMILIES["gemma4_text"] | {"pad_token_id": 0},
        "vision_config": _TOWER | {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 4},
        "audio_config": _TOWER | {"output_proj_dims": 16, "subsampling_conv_channels": [8, 4]},
    },
    "mistral3": {
        "text_config": _TEXT | {"model_type": "ministral3"} | _TIED,
        "vision_config": _TOWER | _PATCHES | {"model_type": "pixtral", "head_dim": 8},
        "image_token_index": 0,
    },
    "llama4": {
        "text_config": _TEXT | {"intermediate_size_mlp": 16, "num_local_experts": 2},
        "vision_config": _TOWER | _PATCHES | dict.fromkeys(["vision_output_dim", "projector_input_dim"], 16),
    },
    "qwen3_next": _TEXT | _EXPERTS | {key: value for key, value in _HYBRID.items() if key != "rope_parameters"},
    "qwen3": _TEXT | _TIED,  # its head is stored although it is tied
    "gpt2": {"vocab_size": len(tiny.VOCABULARY), "n_embd": 32, "n_layer": 1, "n_head": 2, "eos_token_id": tiny.EOS},
}
FAMILIES = list(_CONFIGS)
_PROCESSORS = {
    "qwen3_5": ("Qwen3VLProcessor", "Qwen2VLImageProcessorFast"),
    "qwen3_5_moe": ("Qwen3VLProcessor", "Qwen2VLImageProcessorFast"),
    "gemma3": ("Gemma3Processor", "Gemma3ImageProcessor"),
    "gemma4": ("Gemma4Processor", "Gemma4ImageProcessor"),
    "mistral3": ("PixtralProcessor", "PixtralImageProcessorFast"),
    "llama4": ("Llama4Processor", "Llama4ImageProcessorFast"),
}
# From the names in transformers' memory to the stored ones.
_OLD_NAMES = {r"^model\.language_model": "language_model.model", r"^model\.": ""}
_RENAMED = {
    "gemma3": _OLD_NAMES | {r"^vision_tower\.(vision_model\.)?": "vision_tower.vision_model."},
    "mistral3": _OLD_NAMES,
    "gpt2": {r"^transformer\.": ""},
}
# Tensors that transformers has no place for.
_MTP = {"mtp.fc.weight": (32, 64), "mtp.norm.weight": (32,), "mtp.layers.0.self_attn.k_proj.weight": (16, 32)}
_UNUSED = {
    "qwen3_5": _MTP,
    "qwen3_5_moe": _MTP | {"mtp.layers.0.mlp.experts.0.up_proj.weight": (8, 32)},
    "qwen3_next": _MTP | {"mtp.layers.0.mlp.experts.0.up_proj.weight": (8, 32)},
    "gemma4": {f"model.language_model.layers.2.self_attn.{kind}_proj.weight": (16, 32) for kind in "kv"},
    "gpt2": {"h.0.attn.bias": (1, 1, 4, 4)},
}


def save_model(family, folder, **text_changes):
    """In bfloat16, in two shards."""
    folder = Path(folder)
    given = _CONFIGS[family]
    changes = {"text_config": given["text_config"] | text_changes} if "text_config" in given else text_changes
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(given | changes)))
    torch.manual_seed(0)
    model = tiny.remembering(whole_class(family).from_config(config)).bfloat16()
    model.save_pretrained(folder, save_original_format=family == "qwen3_next")  # each expert apart

    tensors = {}
    for name, tensor in load_file(folder / "model.safetensors").items():
        for pattern, replacement in _RENAMED.get(family, {}).items():
            name = re.sub(pattern, replacement, name)
        tensors[name] = tensor.clone()
    tensors |= {name: torch.randn(shape).bfloat16() for name, shape in _UNUSED.get(family, {}).items()}
    if family == "qwen3":
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].clone()
    write_tensors(tensors, folder)

    tiny.tokenizer().save_pretrained(folder)
    (folder / "LICENSE").write_text("Do as you like.")
    if family in _PROCESSORS:
        processor, images = _PROCESSORS[family]
        files = {
            "preprocessor_config.json": {"processor_class": processor, "image_processor_type": images},
            "video_preprocessor_config.json": {"processor_class": processor},
            "chat_template.json": {"chat_template": tiny.TEMPLATE},
        }
        for name, content in files.items():
            (folder / name).write_text(json.dumps(content))
    return str(folder)


def whole_class(family):
    return transformers.AutoModelForImageTextToText if family in _PROCESSORS else transformers.AutoModelForCausalLM


def write_tensors(tensors, folder):
    for path in Path(folder).glob("model*.safetensors"):
        path.unlink()
    files = {name: f"model-0000{place % 2 + 1}-of-00002.safetensors" for place, name in enumerate(tensors)}
    for file in set(files.values()):
        save_file({name: tensors[name] for name in files if files[name] == file}, Path(folder, file), {"format": "pt"})
    Path(folder, "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))


def tensors_in(folder):
    return {name: each for path in Path(folder).glob("model*.safetensors") for name, each in load_file(path).items()}
