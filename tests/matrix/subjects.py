"""The matrix's models, one of each kind, and the examples that they read."""

import random
from dataclasses import dataclass, field, replace
from functools import cache

import torch
from torch import nn

import handwritten
import probekit as pk
import tiny

QUICK = ("learned", "rotary", "encoder", "encoder_decoder", "peft", "plain")
"""The kinds that `make test` runs."""
KINDS = (*QUICK, "plain_gpt", "time_first", "lens")
NEW_TOKENS, EOS = 4, 1
FORCED = "then"
"""The decoder's first token, as a translator's language is."""
OPENING = "big bird"
"""Every text starts with it, so that it can be a system prompt."""


class Mixer(nn.Module):
    """Each token gets a mean of those up to it."""

    def __init__(self):
        super().__init__()
        self.value = nn.Linear(tiny.WIDTH, tiny.WIDTH)

    def forward(self, x):
        return self.value(x).cumsum(1) / torch.arange(1, x.shape[1] + 1)[:, None]


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.mix = Mixer()
        self.mlp = nn.Sequential(nn.Linear(tiny.WIDTH, 40), nn.Tanh(), nn.Linear(40, tiny.WIDTH))

    def forward(self, x):
        x = x + self.mix(x)
        return x + self.mlp(x)


class Plain(nn.Module):
    """It takes no mask and no cache, and has a keyword for a stage's `inputs` to set."""

    def __init__(self, shift):
        super().__init__()
        self.shift = shift
        self.embed = nn.Embedding(len(tiny.VOCABULARY), tiny.WIDTH)
        self.layers = nn.ModuleList([Block(), Block()])
        self.norm, self.head = nn.LayerNorm(tiny.WIDTH), nn.Linear(tiny.WIDTH, len(tiny.VOCABULARY))

    def forward(self, ids, shift=None):
        x = (
            self.embed(ids)
            + (self.shift if shift is None else shift) * torch.arange(tiny.WIDTH).cos()
        )
        for layer in self.layers:
            x = layer(x)
        return self.head(self.norm(x))


@dataclass(frozen=True, eq=False)
class Subject:
    kind: str
    model: pk.Model
    places: dict[str, tuple[str, str]]
    """What a placeholder in a plugin's options stands for: by name, and by module path."""
    inputs: dict = field(default_factory=dict)
    """For every stage."""
    twin: pk.Model | None = None
    """The same model with `inputs` built in."""

    @property
    def generates(self):
        return self.kind != "encoder"

    @property
    def in_python(self):
        return self.twin or self.model

    def name(self, placeholder):
        return self.places[placeholder][0]

    def path(self, placeholder):
        return self.places[placeholder][1]

    @property
    def opening(self):
        """The tokens with which a decoder starts, where there is an encoder."""
        return [0, *ids(FORCED)] if self.kind == "encoder_decoder" else []

    def hooked(self, text, placeholder, change=lambda x: x):
        """By plain torch: the value at a place after `change`, and the logits."""
        module, seen = self.in_python.module, []

        def turned(x):
            return x.transpose(0, 1) if self.kind == "time_first" else x

        def hook(_, args, x):
            seen.append(change(turned(x)).requires_grad_(torch.is_grad_enabled()))
            return turned(seen[0])

        inputs = {"decoder_input_ids": torch.tensor([self.opening])} if self.opening else {}
        with module.get_submodule(self.path(placeholder)).register_forward_hook(hook):
            output = module(turned(tiny.ids(text)), **inputs)
        logits = output[0] if isinstance(output, tuple) else getattr(output, "logits", output)
        return seen[0], turned(logits)

    def reading(self, template=None, **options):
        """The same module behind a tokenizer that has this chat template."""
        tokenizer = tiny.tokenizer(chat_template=template)
        return replace(self, model=pk.wrap(self.model.module, tokenizer, **options))

    def rows(self, split="test"):
        """The first is the shortest, so that a batch pads it."""
        draw, words = random.Random(split), tiny.WORDS.split()
        ending = "" if self.generates else " <mask> home"
        rows = []
        for index, length in enumerate((1, 5, 3, 5, 3, 1, 3, 5, 3)):
            text, other = (" ".join(draw.sample(words, length + 1)) for _ in range(2))
            answer, distractor = draw.sample(words, 2)
            rows.append(
                {
                    "id": f"{split}{index}",
                    "text": f"{OPENING} {text}{ending}",
                    "other": f"{OPENING} {other}{ending}",
                    "sentence": f"{OPENING} {text} {answer}",
                    "answer": f" {answer}",
                    "distractor": f" {distractor}",
                    "said": f" {answer} {distractor}",
                    "class": index % 3,
                    "label": ("self", "alien", "foil")[index % 3],
                }
            )
        return rows


def marked(kinds):
    """As parameters of a test."""
    import pytest  # `make gpu` uses the subjects without it

    return [pytest.param(kind, marks=() if kind in QUICK else pytest.mark.slow) for kind in kinds]


def ids(text):
    return tiny.ids(text)[0].tolist()


@cache
def subject(kind):
    module, places = _BUILDERS[kind]()
    _draw_weights(module)
    made = Subject(kind, pk.wrap(module, tiny.tokenizer()), places)
    if kind == "plain":
        twin = Plain(shift=0.5).eval()
        made = replace(made, inputs={"shift": 0.5}, twin=pk.wrap(twin, tiny.tokenizer()))
        twin.load_state_dict(module.state_dict(), assign=True)
    if made.generates:
        _end_rows_at_different_steps(made)
    return made


def _places(block, mlp, embedding, stack="blocks"):
    return {
        "<stream>": (f"{stack}.0.hook_resid_post", block),
        "<branch>": (f"{stack}.0.hook_mlp_out", f"{block}.{mlp}"),
        "<decoder>": (f"{stack}.0.hook_mlp_out", f"{block}.{mlp}"),
        "<heads>": (f"{stack}.0.attn.hook_z",) * 2,
        "<embedding>": (embedding,) * 2,
        "<weights>": (block,) * 2,
    }


def _learned():
    module = tiny.module("gpt2", n_layer=2, tie_word_embeddings=False)
    return module, _places("transformer.h.0", "mlp", "transformer.wte")


def _rotary():
    module = tiny.module("mistral", num_hidden_layers=2, sliding_window=3)
    module.generation_config.suppress_tokens = ids("the a cat dog")
    return module, _places("model.layers.0", "mlp", "model.embed_tokens")


def _encoder():
    module = tiny.module("bert", num_hidden_layers=2)
    return module, _places(
        "bert.encoder.layer.0", "output.dropout", "bert.embeddings.word_embeddings"
    )


def _encoder_decoder():
    module = tiny.module("t5", num_layers=2)
    module.lm_head.weight = nn.Parameter(module.lm_head.weight.clone())
    module.generation_config.forced_bos_token_id = ids(FORCED)[0]
    places = _places(
        "encoder.block.0", "layer.1.DenseReluDense", "encoder.embed_tokens", "encoder_blocks"
    )
    decoder = "decoder_blocks.0.hook_mlp_out", "decoder.block.0.layer.2.DenseReluDense"
    return module, places | {"<decoder>": decoder}


def _peft():
    from peft import LoraConfig, get_peft_model

    lora = LoraConfig(task_type="CAUSAL_LM", r=2, target_modules=["q_proj", "v_proj", "down_proj"])
    module = get_peft_model(tiny.module("llama", num_hidden_layers=2), lora).eval()
    root = "base_model.model.model"
    return module, _places(f"{root}.layers.0", "mlp", f"{root}.embed_tokens")


def _plain():
    return Plain(shift=0).eval(), _places("layers.0", "mlp", "embed")


def _plain_gpt():
    return handwritten.GPT().eval(), _places("h.0", "mlp", "embed")


def _time_first():
    """It has no blocks, so its places have only their paths."""
    places = dict.fromkeys(("<branch>", "<decoder>", "<weights>"), "between")
    places |= {"<stream>": "upper", "<embedding>": "embed", "<heads>": "blocks.0.attn.hook_z"}
    return handwritten.LSTM().eval(), {place: (path, path) for place, path in places.items()}


def _lens():
    places = _places("blocks.0", "mlp.hook_out", "embed._original_component")
    stream = {"<stream>": ("blocks.0.hook_resid_post", "blocks.0.hook_out")}
    return tiny.lens().module, places | stream


_BUILDERS = {
    "learned": _learned,
    "rotary": _rotary,
    "encoder": _encoder,
    "encoder_decoder": _encoder_decoder,
    "peft": _peft,
    "plain": _plain,
    "plain_gpt": _plain_gpt,
    "time_first": _time_first,
    "lens": _lens,
}


@torch.no_grad()
def _draw_weights(module):
    """The same in every version of the libraries, and no bias or adapter is zero."""
    generator = torch.Generator().manual_seed(0)
    for name, parameter in sorted(module.named_parameters()):
        is_gain = parameter.ndim == 1 and name.endswith("weight")
        parameter.copy_(torch.randn(parameter.shape, generator=generator) * 0.2 + is_gain)


@torch.no_grad()
def _end_rows_at_different_steps(made):
    """Draw the head's row for EOS until they do."""
    model, generator = made.in_python, torch.Generator().manual_seed(0)
    head = model.module.unembed if made.kind == "lens" else getattr(model.module, "head", None)
    head = head or model.module.get_output_embeddings()
    for _ in range(100):
        head.weight[EOS] = torch.randn(tiny.WIDTH, generator=generator) * 0.4
        lengths = {len(text.split()) for text in model.generate(made.rows(), NEW_TOKENS)}
        if len(lengths - {0}) > 2:
            return
    raise AssertionError(f"The rows of the {made.kind} model all end alike.")
