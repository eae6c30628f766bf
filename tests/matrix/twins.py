"""Seven kinds of model, each beside a twin that only plain torch touches."""

from dataclasses import dataclass
from functools import partial

import torch
from torch import nn
from torch.overrides import TorchFunctionMode

import probekit as pk
import tiny
from handwritten import GPT, LSTM, drawn, seen_at


@dataclass
class Twin:
    """The same weights as the wrapped model's. It reads one text at a time, so nothing is padded."""

    module: nn.Module
    table: nn.Module
    branch: nn.Module
    layers: list[nn.Module]
    head: nn.Module
    time_first: bool = False
    encoder: bool = False

    def logits(self, text):
        """`[vocabulary]`, at the last token, or at a decoder's first."""
        ids = tiny.ids(text)
        if self.time_first:
            return self.module(ids.T)[0][-1, 0]
        decoder = {"decoder_input_ids": torch.tensor([[0]])} if self.has_two_stacks else {}
        output = self.module(ids, **decoder)
        return getattr(output, "logits", output)[0, -1]

    @property
    def has_two_stacks(self):
        return hasattr(self.module, "decoder")

    def state(self, text, module, side):
        """`[position, width]` of a module's input (0) or output (1)."""
        return seen_at(module, side, lambda: self.logits(text), self.time_first)

    def last_pattern(self, text):
        """`[head, query, key]`."""
        with _Softmaxes() as seen:
            self.logits(text)
        return seen.last[0]

    def starting_with(self, soft):
        """In this block, `soft` `[token, width]` replaces the embeddings of a text's first words."""

        def replace(_, args, x):
            if self.time_first:
                return torch.cat([soft[:, None], x[len(soft) :]])
            return torch.cat([soft[None], x[:, len(soft) :]], 1)

        return self.table.register_forward_hook(replace)


class _Softmaxes(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        if function.__name__ == "softmax":
            self.last = result
        return result


@dataclass
class Pair:
    model: pk.Model
    twin: Twin
    parameters: str
    """The table's weights."""
    table: str = "hook_embed"
    branch: str = "blocks.0.hook_mlp_out"
    layers: str | None = None
    """What `decodability` reads, where its default does not serve."""


_eager = partial(tiny.module, attn_implementation="eager")


def _wrapped(module):
    return pk.wrap(module, tiny.tokenizer())


def _gpt(folder):
    net = drawn(GPT)
    twin = Twin(net, net.embed, net.h[0].mlp, list(net.h), net.head)
    return Pair(_wrapped(drawn(GPT)), twin, "embed")


def _lstm(folder):
    """With torch's initial weights, its three layers would all but forget their input."""

    @torch.no_grad()
    def strengthened():
        net = drawn(LSTM)
        for name, weight in net.named_parameters():
            if name.startswith(("lower.weight", "between.weight", "upper.weight")):
                weight.mul_(4)
        return net

    net = strengthened()
    twin = Twin(net, net.embed, net.between, [net.upper], net.head, time_first=True)
    return Pair(_wrapped(strengthened()), twin, "embed", "embed", "between", "upper")


def _gpt2_twin():
    net = _eager("gpt2")
    body = net.transformer
    return Twin(net, body.wte, body.h[0].mlp, list(body.h), net.lm_head)


def _gpt2(folder):
    return Pair(tiny.model("gpt2"), _gpt2_twin(), "transformer.wte")


def _bert(folder):
    net = _eager("bert")
    table, layers = net.bert.embeddings.word_embeddings, list(net.bert.encoder.layer)
    head = net.cls.predictions.decoder
    twin = Twin(net, table, layers[0].output.dense, layers, head, encoder=True)
    return Pair(tiny.model("bert"), twin, "bert.embeddings.word_embeddings")


def _t5(folder):
    net = _eager("t5")
    table, layers = net.encoder.embed_tokens, list(net.encoder.block)
    twin = Twin(net, table, layers[0].layer[1].DenseReluDense, layers, net.lm_head, encoder=True)
    return Pair(tiny.model("t5"), twin, "shared", branch="encoder_blocks.0.hook_mlp_out")


def _peft(folder):
    """The table has an adapter too, or it would be frozen already."""
    from peft import LoraConfig, get_peft_model

    def adapted(base):
        targets = ["q_proj", "down_proj", "embed_tokens"]
        lora = LoraConfig(r=2, target_modules=targets, init_lora_weights=False)
        return drawn(get_peft_model, base, lora)

    net = adapted(_eager("llama"))
    body = net.base_model.model.model
    twin = Twin(net, body.embed_tokens, body.layers[0].mlp, list(body.layers), net.lm_head)
    model = _wrapped(adapted(tiny.module("llama")))
    return Pair(model, twin, "base_model.model.model.embed_tokens")


def _lens(folder):
    """Its twin is the Hugging Face model that it was made from."""
    return Pair(tiny.lens(folder), _gpt2_twin(), "embed", "embed")


PAIRS = {
    "Plain GPT": _gpt,
    "Time-first LSTM": _lstm,
    "GPT-2": _gpt2,
    "BERT": _bert,
    "T5": _t5,
    "PEFT": _peft,
    "TransformerLens": _lens,
}
"""By column. Each takes an empty folder."""
