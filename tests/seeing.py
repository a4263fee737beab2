"""Tiny random vision models with their real processors, and pictures for them."""

import numpy as np
import tiny
import torch
import transformers
from PIL import Image
from transformers.models.idefics3.image_processing_pil_idefics3 import Idefics3ImageProcessorPil
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

FAMILIES = ["idefics3", "qwen2_5_vl", "qwen2_vl"]
TEXT = {
    "hidden_size": 32,
    "intermediate_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "initializer_range": 0.15,
    "bos_token_id": 1,
    "eos_token_id": tiny.EOS,
    "pad_token_id": None,
}
TOWER = {"hidden_size": 16, "intermediate_size": 32, "patch_size": 4, "initializer_range": 0.15}
TEMPLATE = (
    "{% for m in messages %}<{{ m.role }}>{% for part in m.content %}{% if part.type == 'image' %}PICTURE"
    "{% elif part.type == 'text' %}{{ part.text }}{% endif %}{% endfor %}{% endfor %}<bot>"
)


def noise(seed, size=(16, 24)):
    return Image.fromarray(np.random.default_rng(seed).integers(256, size=(*size[::-1], 3), dtype=np.uint8))


def save_model(family, folder):
    words = tiny.tokenizer()
    config, processor, placeholder = (_idefics3 if family == "idefics3" else _qwen)(family, words)
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    processor.chat_template = TEMPLATE.replace("PICTURE", placeholder)
    processor.save_pretrained(folder)
    return str(folder)


def _idefics3(family, words):
    marks = ["<image>", "<fake_token_around_image>", "<global-img>", "<end_of_utterance>"]
    words.add_tokens(marks + [f"<row_{i}_col_{j}>" for i in (1, 2) for j in (1, 2)], special_tokens=True)
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}}
    processor = transformers.Idefics3Processor(Idefics3ImageProcessorPil(**sizes), words, image_seq_len=4)
    config = transformers.Idefics3Config(
        text_config=TEXT | {"model_type": "llama", "vocab_size": len(words)},
        vision_config=TOWER | {"image_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        image_token_id=words.convert_tokens_to_ids("<image>"),
        pad_token_id=tiny.EOS,
    )
    return config, processor, "<image>"


def _qwen(family, words):
    marks = {"image": "<|image_pad|>", "video": "<|video_pad|>", "vision_start": "<|vision_start|>"}
    words.add_tokens([*marks.values(), "<|vision_end|>"], special_tokens=True)
    whole = {"qwen2_5_vl": transformers.Qwen2_5_VLProcessor, "qwen2_vl": transformers.Qwen2VLProcessor}[family]
    stills = type(whole.__name__, (whole,), {"get_attributes": classmethod(lambda _: ["image_processor", "tokenizer"])})
    images = Qwen2VLImageProcessorPil(patch_size=4, size={"shortest_edge": 64, "longest_edge": 4096})
    tower = {"out_hidden_size": 32, "window_size": 16, "fullatt_block_indexes": [1]}
    tower = tower if family == "qwen2_5_vl" else {"embed_dim": 16, "hidden_size": 32}
    rope = {"rope_type": "default", "rope_theta": 10.0, "mrope_section": [2, 1, 1]}
    config = transformers.AutoConfig.for_model(
        family,
        text_config=TEXT | {"vocab_size": len(words), "rope_parameters": rope},
        vision_config=TOWER | {"depth": 2, "num_heads": 2} | tower,
        **{f"{kind}_token_id": words.convert_tokens_to_ids(mark) for kind, mark in marks.items()},
    )
    return config, stills(images, words), "<|vision_start|><|image_pad|><|vision_end|>"
