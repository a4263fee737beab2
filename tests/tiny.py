"""Tiny random models, random trees, and the plain references that the tuned path is checked against."""

import numpy as np
import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from rollwise.tree import Author, Segment

SPECIAL = ["<unk>", "<s>", "</s>", "<user>", "<bot>", "<system>"]
VOCABULARY = SPECIAL + list("0123456789abcdefghijklmnopqrstuvwxyz+-*/=:,.? \n")
EOS = VOCABULARY.index("</s>")
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"
    "{% if add_generation_prompt %}<bot>{% if enable_thinking %}think:{% endif %}{% endif %}"
)
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
DELTA_RULE = {
    "layer_types": ["linear_attention", "full_attention"],
    "head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 6,
    "linear_value_head_dim": 8,
}
FAMILIES = {
    "llama": {},
    "qwen2": {},
    "qwen3": {"head_dim": 16},
    "mistral": {"sliding_window": 7},
    "gemma2": {
        "head_dim": 8,
        "sliding_window": 5,
        "attn_logit_softcapping": 2.0,
        "final_logit_softcapping": 3.0,
    },
    "granite": {"logits_scaling": 2.0, "attention_multiplier": 0.3},
    "phi": {},  # a bias in the head, and partial rotary embeddings
    "qwen3_moe": {"head_dim": 16, **EXPERTS},
    "gemma4_text": {  # heads of two sizes, and a last layer that reads another's keys and values
        "num_hidden_layers": 3,
        "layer_types": ["sliding_attention", "full_attention", "full_attention"],
        "num_kv_shared_layers": 1,
        "head_dim": 8,
        "global_head_dim": 16,
        "sliding_window": 5,
        "vocab_size_per_layer_input": len(VOCABULARY),
        "hidden_size_per_layer_input": 4,
    },
    "gpt_oss": {"head_dim": 8, "sliding_window": 5, "num_local_experts": 4, "num_experts_per_tok": 2},  # sinks
    "lfm2": {"layer_types": ["conv", "full_attention"], "conv_bias": True},
    "qwen3_5_text": DELTA_RULE,
    "qwen3_next": DELTA_RULE | EXPERTS | {"shared_expert_intermediate_size": 16},
    "granitemoehybrid": {  # Mamba 2
        "layer_types": ["linear_attention", "full_attention"],
        "mamba_n_heads": 8,
        "mamba_n_groups": 2,
        "mamba_d_state": 6,
        "mamba_chunk_size": 16,
        "num_local_experts": 0,
        "shared_intermediate_size": 64,
    },
    "mamba": {"state_size": 4},  # it has no attention
}
TREE_FAMILIES = [family for family in FAMILIES if family != "mamba"]


def tokenizer():
    backend = Tokenizer(models.WordLevel({token: i for i, token in enumerate(VOCABULARY)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split("", "isolated")
    backend.decoder = decoders.Fuse()
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        pad_token="</s>",  # as in many real models; it must not hide the stop token from the loss
        extra_special_tokens=SPECIAL[3:],
        chat_template=TEMPLATE,
    )


def save_model(family, folder, **changes):
    sizes = {
        "vocab_size": len(VOCABULARY),
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "max_position_embeddings": 20_000,
        "initializer_range": 0.15,  # large enough for context to matter
        "bos_token_id": 1,
        "eos_token_id": EOS,
        "pad_token_id": None,
    }
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **sizes | FAMILIES[family] | changes)
    model = transformers.AutoModelForCausalLM.from_config(config)
    remembering(model).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)


def remembering(model):
    """As it starts out, a recurrent layer forgets nearly all at each token."""
    for name, weight in model.named_parameters():
        if name.endswith("A_log"):
            weight.data.uniform_(-4, 0)
    return model


def stock_model(folder):
    return transformers.AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").eval()


def assert_same_function(model, folder):
    ids = torch.arange(model.config.vocab_size)[None]
    torch.testing.assert_close(model(ids).logits, stock_model(folder)(ids).logits, atol=2e-4, rtol=0)


def random_tokens(rng, count):
    return rng.integers(len(SPECIAL), len(VOCABULARY), count, dtype=np.int32)


def random_tree(rng, depth, longest=40):
    """Policy and environment segments of any length and temperature, under a prompt."""
    root = Segment(random_tokens(rng, rng.integers(1, longest)))
    layer = [root]
    for level in range(depth):
        layer = [
            Segment(
                random_tokens(rng, rng.integers(1, longest)),
                parent,
                Author.ENVIRONMENT if level and rng.random() < 0.2 else Author.POLICY,
                temperature=float(rng.choice([0.7, 1.0, 1.3])),
            )
            for index, parent in enumerate(layer)
            for _ in range(rng.integers(0 if index else 2, 3 if level else 5))
        ]
    return root


def trie_size(segments):
    """The inputs of all their paths, counted once in each tree."""
    return len({(s.path()[0], *s.sequence()[:end].tolist()) for s in segments for end in range(1, s.end)})


def flat_logprobs(model, segment):
    """A segment's log-probs from its whole sequence, through the stock model."""
    ids = torch.from_numpy(segment.sequence()).long()
    logits = model(input_ids=ids[None]).logits[0, segment.start - 1 : -1]
    return (logits / (segment.temperature or 1)).log_softmax(-1).gather(1, ids[segment.start :, None])[:, 0]


def assert_scores_as_stock(engine, folder):
    """An engine's log-probs by the frozen model in a folder, for segments of several trees in no order."""
    rng = np.random.default_rng(0)
    segments = [segment for depth in (1, 2, 2) for segment in random_tree(rng, depth).walk() if segment.parent]
    asked = [segments[place] for place in rng.integers(len(segments), size=len(segments))]  # some twice, some not
    stock = stock_model(folder)
    for segment, found in zip(asked, engine.frozen_logprobs(folder, asked), strict=True):
        np.testing.assert_allclose(found, flat_logprobs(stock, segment).detach(), atol=1e-4)


def gradient(model):
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    return torch.cat([(torch.zeros_like(w) if w.grad is None else w.grad).flatten() for w in weights])


def relative_error(found, expected):
    assert expected.norm() > 0
    return float((found - expected).norm() / expected.norm())
