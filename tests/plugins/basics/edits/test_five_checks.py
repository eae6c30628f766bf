"""Every general intervention, on every kind of model, against a hook that is written by hand."""

import operator
from contextlib import contextmanager
from dataclasses import dataclass

import pytest
import torch

import probekit as pk
import tiny


@dataclass
class Subject:
    model: pk.Model
    examples: list
    site: str
    path: str
    """The module whose output `site` is."""
    block: str
    """What is bypassed."""
    block_path: str
    parameter: str

    def alone(self, value):
        """The site's value for one input, by a plain hook, without the batch axis."""
        seen, module = [], self.model.module
        given = tiny.ids(value) if isinstance(value, str) else value[None]
        extra = {"decoder_input_ids": torch.zeros(1, 1).long()} if "encoder" in self.path else {}
        with hook(module, self.path, lambda x: seen.append(x.clone()) or x), torch.no_grad():
            module(given, **extra)
        return seen[0][0]

    @property
    def reads_text(self):
        return "text" in self.examples[0]

    def inputs(self, column=None):
        return [each[column or ("text" if self.reads_text else "input")] for each in self.examples]

    def check(self, use, strong, neutral, change, **options):
        pk.testing.check(
            self.model,
            self.examples,
            pk.intervention(use, site=self.site, **strong),
            neutral=pk.intervention(use, site=self.site, **neutral),
            oracle=lambda module: hook(module, self.path, change),
            **options,
        )


def hook(module, path, change):
    return module.get_submodule(path).register_forward_hook(lambda _, args, out: change(out))


SLOW = [pytest.param(kind, marks=pytest.mark.slow) for kind in ("llama", "lens", "bridge")]


@pytest.fixture(scope="module", params=["gpt2", "t5", "convnet", *SLOW])
def subject(request, tmp_path_factory):
    texts = [{"text": a, "other": b} for a, b in zip(tiny.TEXTS, tiny.PAIRED, strict=True)]
    kind = request.param
    if kind == "convnet":
        pairs = zip(tiny.images(), tiny.images(seed=1), strict=True)
        examples = [{"input": a, "other": b} for a, b in pairs]
        return Subject(tiny.convnet(), examples, "3", "3", "2", "2", "3.weight")
    if kind in ("lens", "bridge"):
        model = tiny.lens(tmp_path_factory.mktemp("gpt2") if kind == "bridge" else None)
        names = "blocks.1.hook_mlp_out", "blocks.1.mlp", "blocks.1.hook_resid_post", "blocks.1"
        return Subject(model, texts, *names, "blocks.1.mlp.in.weight")
    stack, block, mlp, weight = {
        "gpt2": ("blocks", "transformer.h.1", "mlp", "c_fc"),
        "llama": ("blocks", "model.layers.1", "mlp", "up_proj"),
        "t5": ("encoder_blocks", "encoder.block.1", "layer.1.DenseReluDense", "wi"),
    }[kind]
    names = f"{stack}.1.hook_mlp_out", f"{block}.{mlp}", f"{stack}.1.hook_resid_post", block
    return Subject(tiny.model(kind), texts, *names, f"{block}.{mlp}.{weight}.weight")


def into_rows(values):
    def change(x):
        x = x.clone()
        for row, value in enumerate(values):
            x[row, : len(value)] = value
        return x

    return change


def test_scale(subject):
    subject.check("scale", {"factor": -2}, {"factor": 1}, lambda x: x * -2)


def test_scale_at_the_last_token(subject):
    if not subject.reads_text:
        with pytest.raises(pk.InputError, match="No positions can be chosen"):
            subject.check("scale", {"factor": 3}, {"factor": 1, "positions": -1}, None)
        return

    def change(x):
        x = x.clone()
        for row, text in enumerate(tiny.TEXTS):
            x[row, len(text.split()) - 1] *= 3
        return x

    subject.check("scale", {"factor": 3, "positions": -1}, {"factor": 1, "positions": -1}, change)


def test_add_a_given_vector(subject):
    vector = torch.linspace(-1, 2, tiny.WIDTH if subject.reads_text else 5)
    strong, neutral = ({"vector": vector, "strength": strength} for strength in (2, 0))
    subject.check("add", strong, neutral, lambda x: x + 2 * vector)


def test_add_a_difference_of_means(subject):
    values = [subject.alone(each) for each in subject.inputs()]
    values = [value[-1] for value in values] if subject.reads_text else values
    vector = (values[0] + values[2]) / 2 - values[1]
    data = [each | {"label": index % 2} for index, each in enumerate(subject.examples)]
    sides = {"toward": {"label": 0}, "away": {"label": 1}}
    subject.check("add", sides, sides | {"strength": 0}, lambda x: x + vector, data=data)


def test_add_a_random_direction(subject):
    vector = torch.ones(tiny.WIDTH if subject.reads_text else 5)
    strong = {"vector": vector, "random": 3}
    with subject.model.capture(subject.site) as plain:
        subject.model(pk.Examples(subject.examples))
    control = pk.intervention("add", site=subject.site, **strong)
    with subject.model.intervene(control), subject.model.capture(subject.site) as moved:
        subject.model(pk.Examples(subject.examples))
    added = (moved[subject.site] - plain[subject.site]).flatten(0, -2)[0]
    assert added.norm() == pytest.approx(len(vector) ** 0.5, rel=1e-4)
    assert not torch.allclose(added, vector, atol=0.1)
    subject.check("add", strong, strong | {"strength": 0}, lambda x: x + added)


def test_zero_ablation(subject):
    subject.check("ablate", {}, {"enabled": False}, torch.zeros_like)


def test_mean_ablation(subject):
    values = [subject.alone(each) for each in subject.inputs()]
    mean = torch.stack([v.mean(0) if subject.reads_text else v for v in values]).mean(0)
    subject.check("ablate", {"method": "mean"}, {"enabled": False}, lambda x: mean.expand_as(x))


def test_resample_ablation(subject):
    reference = subject.inputs("other")[0]
    value = subject.alone(reference)
    if subject.reads_text:  # past its end, its last token serves
        value = value[torch.arange(8).clamp(max=len(value) - 1)]
    data = [{"text" if subject.reads_text else "input": reference}]
    strong = {"method": "resample"}
    subject.check("ablate", strong, {"enabled": False}, lambda x: value.expand_as(x), data=data)


def test_resampling_from_many_does_not_depend_on_the_batch(subject):
    item = pk.intervention("ablate", site=subject.site, method="resample")
    pk.testing.check_liveness(subject.model, subject.examples, item)
    pk.testing.check_invariance(subject.model, subject.examples, item)


def test_patch(subject):
    values = [subject.alone(each) for each in subject.inputs("other")]
    itself = {"source": "text" if subject.reads_text else "input"}
    subject.check("patch", {"source": "other"}, itself, into_rows(values))


def test_bypass(subject):
    @contextmanager
    def skipped(module):
        block, seen = module.get_submodule(subject.block_path), []

        def restore(_, args, out):
            return (seen.pop(), *out[1:]) if isinstance(out, tuple) else seen.pop()

        keep = block.register_forward_pre_hook(lambda _, args: seen.append(args[0].clone()))
        with keep, block.register_forward_hook(restore):
            yield

    strong = pk.intervention("bypass", site=subject.block)
    neutral = pk.intervention("bypass", site=subject.block, enabled=False)
    pk.testing.check(subject.model, subject.examples, strong, neutral=neutral, oracle=skipped)


def test_freeze(subject):
    @contextmanager
    def frozen(module):
        parameter = operator.attrgetter(subject.parameter)(module)
        parameter.requires_grad_(False)
        yield
        parameter.requires_grad_(True)

    strong = pk.intervention("freeze", parameters=subject.parameter)
    neutral = pk.intervention("freeze", parameters=subject.parameter, enabled=False)
    pk.testing.check(subject.model, subject.examples, strong, neutral=neutral, oracle=frozen)
