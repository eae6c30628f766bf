"""Tiny random models of every supported kind, and a tokenizer that needs no download."""

import torch
from torch import nn

import probekit as pk

WORDS = "the a cat dog bird sat ran flew on to under mat park tree and then slept home big small"
SPECIAL = ["<pad>", "</s>", "<s>", "<unk>", "<mask>"]
VOCABULARY = [*SPECIAL, *WORDS.split()]
TEXTS = ["the cat sat on the mat", "a dog ran", "the big bird flew to a small tree"]
PAIRED = ["the dog sat on a mat", "a bird flew", "the small cat ran to a big park"]
"""As long as `TEXTS`, one by one."""
WIDTH, HEADS, LAYERS = 24, 4, 3

_COMMON = {"hidden_size": WIDTH, "num_attention_heads": HEADS, "num_hidden_layers": LAYERS}
_WIDE = _COMMON | {"intermediate_size": 40, "initializer_range": 0.2, "max_position_embeddings": 64}
_GROUPED = _WIDE | {"num_key_value_heads": 2, "head_dim": 8}
CONFIGS = {
    "gpt2": {"n_embd": WIDTH, "n_head": HEADS, "n_layer": LAYERS, "n_positions": 64}
    | {"initializer_range": 0.2},
    **dict.fromkeys(
        ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "gemma3_text"), _GROUPED
    ),
    "gpt_neox": _WIDE | {"use_parallel_residual": False, "hidden_size": 32},
    "mixtral": _GROUPED | {"num_local_experts": 4},
    "bert": _WIDE,
    "t5": {"d_model": WIDTH, "d_kv": 8, "d_ff": 40, "num_heads": HEADS, "num_layers": LAYERS}
    | {"decoder_start_token_id": 0},
    "opt": _COMMON | {"ffn_dim": 40, "word_embed_proj_dim": WIDTH, "init_std": 0.2},
}


def tokenizer(**options):
    """One token for each word. It adds no special token."""
    from tokenizers import Tokenizer, models, pre_tokenizers
    from transformers import PreTrainedTokenizerFast

    bare = Tokenizer(models.WordLevel({word: i for i, word in enumerate(VOCABULARY)}, "<unk>"))
    bare.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    roles = ("pad_token", "eos_token", "bos_token", "unk_token", "mask_token")
    named = dict(zip(roles, SPECIAL, strict=True))
    return PreTrainedTokenizerFast(tokenizer_object=bare, **named | options)


def ids(text):
    """`[1, position]`, without the tokenizer."""
    return torch.tensor([[VOCABULARY.index(word) for word in text.split()]])


def module(family="gpt2", **overrides):
    """A Hugging Face model in eval mode. Its weights are large enough for every part to matter."""
    import transformers

    tokens = {
        "vocab_size": len(VOCABULARY),
        "pad_token_id": 0,
        "eos_token_id": 1,
        "bos_token_id": 2,
    }
    config = transformers.AutoConfig.for_model(family, **CONFIGS[family] | tokens | overrides)
    head = {"bert": "MaskedLM", "t5": "Seq2SeqLM"}.get(family, "CausalLM")
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return getattr(transformers, f"AutoModelFor{head}").from_config(config).eval()


def model(family="gpt2", **overrides):
    return pk.wrap(module(family, **overrides), tokenizer())


def lens(folder=None, family="gpt2"):
    """A TransformerLens model: its own kind, or a bridge over a tiny model saved in `folder`."""
    from transformer_lens import TransformerBridge

    if folder is not None:
        module(family).save_pretrained(folder)
        tokenizer().save_pretrained(folder)
        bridge = TransformerBridge.boot_transformers(str(folder), device="cpu")
        return pk.wrap(bridge.eval(), tokenizer())
    config = {"d_model": WIDTH, "d_head": 6, "n_heads": HEADS, "n_layers": LAYERS, "n_ctx": 64}
    config |= {"d_vocab": len(VOCABULARY), "d_mlp": 40, "act_fn": "gelu", "initializer_range": 0.2}
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return pk.wrap(TransformerBridge.boot_native(config).eval(), tokenizer())


def convnet():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        stem = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(inplace=True)
        body = nn.Conv2d(4, 4, 3, padding=1), nn.Tanh()
        return pk.wrap(nn.Sequential(*stem, *body, nn.Flatten(), nn.Linear(100, 5)).eval())


def images(count=3, seed=0):
    return torch.randn(count, 3, 5, 5, generator=torch.Generator().manual_seed(seed))
