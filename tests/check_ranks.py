"""DDP, FSDP2 and tensor parallelism in real processes, against one process. It needs no network.

    python tests/check_ranks.py DEVICE [CHECK ...]

Two GPUs get a rank each. Otherwise two ranks run on the CPU, and a single GPU then runs one alone.
Each rank also holds the plain model, which reads all the texts and gives the expected values.
"""

import os
import sys
import tempfile
import traceback
import warnings
from contextlib import contextmanager
from dataclasses import replace
from datetime import timedelta
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import torch.distributed as dist
import transformers
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import probekit as pk
import tiny
from check_placement import PLACES, difference, is_installed
from matrix.cases import cases
from matrix.subjects import Subject
from matrix.trials import Trial
from probekit import internals, kit
from probekit.ground.changes import override

FAMILIES = {
    "llama": tiny.CONFIGS["llama"] | {"attention_bias": True, "intermediate_size": 42},
    "qwen3": tiny.CONFIGS["qwen3"],  # a norm inside attention
    "gemma2": tiny.CONFIGS["gemma2"],  # a norm after each branch, and a tied head
    "mixtral": tiny.CONFIGS["mixtral"],  # no table, so all its sites come from trials
}
TEXTS = ["the cat sat on the mat", "a dog ran", "the big bird flew to a small tree"]
TEXTS += ["a cat", "dog ran", "the park"]
OTHERS = ["the dog sat on a mat", "a bird flew", "the small cat ran to a big park"]
OTHERS += ["big dog", "cat sat", "a tree"]
ROWS = [{"text": text, "other": other} for text, other in zip(TEXTS, OTHERS, strict=True)]
OF_HEADS = ["attn.hook_z", "attn.hook_pattern", "attn.hook_result", "attn.hook_q", "attn.hook_k"]
OF_HEADS += ["attn.hook_v", "hook_q_input", "hook_v_input"]
SITES = [f"blocks.1.{name}" for name in (*OF_HEADS, "mlp.hook_post", "hook_resid_mid")]
Z, MLP = "blocks.1.attn.hook_z", "blocks.1.hook_mlp_out"
REFUSED = {("tp", "cache_swap_kv"): "Use soft tokens"}


def close(found, expected, tolerance=2e-4):
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance)


@contextmanager
def refused(words):
    try:
        yield
    except pk.InputError as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"nothing was refused with: {words}")


class Pair:
    """A model over the ranks, the same in one process, and this rank's part of a batch."""

    def __init__(self, kind, device, folder, family="llama", **options):
        self.kind, self.device, self.folder = kind, device, folder
        load = transformers.AutoModelForCausalLM.from_pretrained
        self.one = pk.wrap(load(folder / family).to(device), tiny.tokenizer())
        if kind == "tp":
            net = load(folder / family, tp_plan="auto")
        else:
            net = self.spread(load(folder / family).to(device), **options)
        self.model = pk.wrap(net, tiny.tokenizer())
        share = len(TEXTS) // dist.get_world_size()
        start = dist.get_rank() * share
        self.own = slice(None) if kind == "tp" else slice(start, start + share)

    def spread(self, net, **options):
        if self.kind == "ddp":
            return DistributedDataParallel(net)
        mesh = dist.device_mesh.init_device_mesh(self.device.type, (dist.get_world_size(),))
        for part in (*net.model.layers, net) if hasattr(net, "model") else (*net.children(), net):
            fully_shard(part, mesh=mesh, **options)
        return net

    def of(self, family, **options):
        return Pair(self.kind, self.device, self.folder, family, **options)

    def agree(self, read, *items, inputs=TEXTS):
        """`read(model, inputs)` gives a list with a value for each input."""
        with self.one.intervene(*items, data=ROWS), self.model.intervene(*items, data=ROWS):
            close(read(self.model, inputs[self.own]), read(self.one, inputs)[self.own])


@torch.no_grad()
def logits(model, inputs):
    feed = model.feed(inputs)
    return [row[mask] for row, mask in zip(model.logits(feed), feed.mask, strict=True)]


def last_logit(all_logits):
    return all_logits[:, -1, 7]


def edits_and_captures(pair, sites=SITES):
    for site in sites:
        heads = {"heads": [-1]} if site.endswith(tuple(OF_HEADS)) else {}
        pair.agree(logits, pk.intervention("scale", site=site, factor=-2, **heads))
    seen = []
    for model in (pair.model, pair.one):
        with torch.no_grad(), model.capture(sites) as captured:
            model(TEXTS[pair.own])
        seen.append({site: captured[site] for site in sites})
    close(*seen)


def a_head_is_the_models_own(pair):
    """Against a hook written by hand, in the part of the heads that the last rank holds."""

    def without_last_head(_, args):
        return torch.cat([args[0][..., :-8], 0 * args[0][..., -8:]], -1)

    projection = pair.one.module.model.layers[1].self_attn.o_proj
    with projection.register_forward_pre_hook(without_last_head):
        expected = logits(pair.one, TEXTS)
    with pair.model.intervene(pk.intervention("ablate", site=Z, heads=[3])):
        close(logits(pair.model, TEXTS[pair.own]), expected[pair.own])


def units_and_paths(pair):
    for site in ("blocks.1.mlp.hook_post[3,40]", "model.layers.1.mlp.act_fn"):
        pair.agree(logits, pk.intervention("ablate", site=site))
    assert pair.model.sites() == pair.one.sites()
    assert pair.model.config.num_attention_heads == tiny.HEADS


def other_families(pair):
    edits_and_captures(pair.of("qwen3"), [Z, "model.layers.1.self_attn.q_norm"])
    edits_and_captures(pair.of("mixtral"), [*SITES[:4], MLP])
    edges = [["input", "a1.h3<q>"], ["a1.h3", "logits"]]
    circuit = pk.intervention("circuit", edges=edges, source="other")
    pair.of("gemma2").agree(logits, circuit, inputs=ROWS)


def random_edits_follow_the_example(pair):
    noise = pk.intervention("noise", site=Z, std=1)
    pair.agree(logits, noise)
    pair.agree(logits, noise, inputs=ROWS)
    pair.agree(lambda model, texts: list(model.activations(texts, MLP)[MLP]), noise)
    pair.agree(logits, pk.intervention("ablate", site=Z, method="resample"))


def donors(pair):
    """No text of the second rank reaches the position 3, so only the first one runs a donor."""
    late = pk.intervention("patch", site=Z, source="other", positions="3:")
    for model, rows in ((pair.one, ROWS), (pair.model, ROWS[pair.own])):
        with model.intervene(late):
            found = logits(model, rows)
            logits(model, ROWS)  # an edit must fire on every rank at some time
        if model is pair.one:
            expected = found[pair.own]
    close(found, expected)
    untabled = pair.of("mixtral").model  # its first trial is made inside that donor
    late = pk.intervention("patch", site="model.layers.0", source=OTHERS[:1], positions="3:")
    with torch.no_grad(), untabled.intervene(late):
        untabled(tiny.ids(TEXTS[pair.own][0]).to(pair.device))
        untabled(TEXTS[0])
    by_path = pk.intervention("patch", site="model.layers.0.mlp", source="other")
    pair.agree(logits, by_path, inputs=ROWS)
    pair.agree(logits, pk.intervention("ablate", site=Z, method="mean"))


def decoding_of_unlike_lengths(pair):
    tokens = 3 if pair.kind == "tp" else 3 + 2 * dist.get_rank()

    def generated(model, rows):
        return [list(ids) for ids in model.generate_ids(rows, tokens)]

    def pooled(model, texts):  # in a number of batches that differs between the ranks
        return list(model.activations(texts, Z, batch_tokens=8)[Z])

    patch = pk.intervention("patch", site=Z, source="other", positions=-1)
    pair.agree(generated, patch, inputs=ROWS)
    pair.agree(pooled)


def out_of_memory_on_one_rank(pair):
    """Ranks that run apart go on in smaller batches. Those that share each pass cannot."""

    def scarce(x, context):
        if len(x) > 1 and (pair.kind == "tp" or dist.get_rank() == 0):
            raise torch.OutOfMemoryError("out of memory")
        return x

    try:
        with pair.model.intervene(pk.intervention(scarce, site=MLP)):
            found = pair.model.generate_ids(TEXTS[pair.own], 3)
    except torch.OutOfMemoryError:
        assert pair.kind == "tp"
    else:
        assert pair.kind != "tp" and found == pair.one.generate_ids(TEXTS, 3)[pair.own]


def gradients_and_lenses(pair):
    ids = tiny.ids(TEXTS[pair.own][0]).to(pair.device)
    found = [model.gradients(ids, SITES, last_logit) for model in (pair.model, pair.one)]
    close(*found)
    z, stream = found[1][Z], found[1][SITES[-1]]
    with torch.no_grad():
        close(pair.model.head_results(Z, z), pair.one.head_results(Z, z))
        close(pair.model.unembed(stream), pair.one.unembed(stream))
        with pair.model.capture(Z) as seen:
            pair.model.run_to(TEXTS[pair.own], Z)
    assert seen[Z].shape[2] == tiny.HEADS


def training(pair):
    """After passes of probekit's own, and with edits, a donor and a loss on a capture."""
    pair = pair.of("llama")
    rows = [{"ids": [5 + n, 9, 20 - n, 6], "other": [7, 8 + n, 11, 12]} for n in range(len(TEXTS))]
    items = [
        pk.intervention("noise", site=Z, std=0.3),
        pk.intervention("scale", site="blocks.0.attn.hook_pattern", factor=0.5, heads=[2]),
        pk.intervention("scale", site="blocks.0.attn.hook_result", factor=2, heads=[1]),
        pk.intervention("scale", site="blocks.1.hook_k_input", factor=2, heads=[1]),
        pk.intervention("patch", site=MLP, source="other", positions=1),
    ]
    for model, batch in ((pair.model, rows[pair.own]), (pair.one, rows)):
        model.gradients(batch, Z, last_logit)
        optimizer = torch.optim.SGD(model.parameters(), lr=0.05, foreach=False)
        with model.train().intervene(*items):
            for _ in range(2):
                with model.capture(Z, grad=True) as seen:
                    loss = last_logit(model.logits(batch)).mean()
                (loss + seen[Z].square().mean()).backward()
                optimizer.step()
                optimizer.zero_grad()
    weights = {name: kit.whole(p.detach()) for name, p in pair.model.named_parameters()}
    close(weights, {name: p.detach() for name, p in pair.one.named_parameters()})


class Halved(pk.Intervention):
    def attach(self, hooks):
        names = ["lm_head", "model.layers.0.self_attn.o_proj", "model.layers.1.mlp"]
        for parameter in hooks.model.find_parameters(names).values():
            hooks.overwrite(parameter, kit.whole(parameter).flip(0) / 2)


def edits_of_weights(pair):
    pair.agree(logits)  # FSDP now has the outermost weights gathered
    pair.agree(logits, Halved())
    pair.agree(logits, Halved(), pk.intervention("patch", site=Z, source="other"), inputs=ROWS)
    with pair.model.intervene(Halved()):
        logits(pair.model, TEXTS)
        with pair.model.unedited():
            close(logits(pair.model, TEXTS), logits(pair.one, TEXTS))
    with refused("no head 9"), pair.model.intervene(pk.intervention("ablate", site=Z, heads=9)):
        logits(pair.model, TEXTS)
    for model in (pair.model, pair.one):  # by the module's own attribute, after a pass that raised
        with model.attaching() as hooks:
            hooks.overwrite(model.traits.root.lm_head.weight, torch.zeros(()))
            assert not logits(model, TEXTS)[0].any()
    fork = pair.model.fork()
    with torch.no_grad():
        for parameter in pair.model.parameters():
            parameter.mul_(2)
    logits(pair.model, TEXTS)
    fork.restore()
    pair.agree(logits)


class Masked(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(25, 8), nn.Linear(8, 25)
        self.register_buffer("gain", torch.ones(()))

    def forward(self, ids, pad_mask=None):
        x = self.embed(ids)
        weights = (torch.ones_like(ids) if pad_mask is None else pad_mask)[..., None]
        mean = (x * weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
        return self.head(x + self.gain * mean)


def plain_modules(pair):
    """Only the first rank has padding, which is what starts the trials of a mask."""

    def both(make):
        made = []
        for _ in range(2):
            torch.manual_seed(0)
            made.append(make().to(pair.device))
        return pk.wrap(pair.spread(made[0]), tiny.tokenizer()), pk.wrap(made[1], tiny.tokenizer())

    model, one = both(Masked)
    close(logits(model, TEXTS[pair.own]), logits(one, TEXTS)[pair.own])
    (model, one), feed = both(Masked), one.feed(TEXTS[pair.own])
    last = pk.intervention("scale", site="embed", factor=3, positions=-1)
    with torch.no_grad(), model.intervene(last), one.intervene(last):
        close(model.module(feed.ids, feed.mask), one.module(feed.ids, feed.mask))
    model, one = both(lambda: nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2)))
    x, noise = torch.randn(len(TEXTS), 4).to(pair.device), pk.intervention("noise", site="0", std=1)
    with torch.no_grad(), model.intervene(noise), one.intervene(noise):
        close(model(x[pair.own]), one(x)[pair.own])


def every_intervention(pair):
    """In scoring and in decoding, on the same rows in all ranks."""
    pair = pair.of("llama")
    plain = Subject("rotary", pair.one, PLACES)
    data = {split: plain.rows(split)[:4] for split in ("train", "test")}
    faults = []
    for case in filter(is_installed, cases("interventions")):
        if case.trains:
            continue
        found, expected = (
            Trial(subject, data, pair.folder).from_python("interventions", case)
            for subject in (replace(plain, model=pair.model), plain)
        )
        words = REFUSED.get((pair.kind, case.name))
        if fault := (words not in str(found)) if words else difference(found, expected):
            faults.append(f"{case.name}: {fault}")
    assert not faults, "\n".join(faults)


class Updated(pk.Intervention):
    """As a LoRA does, on a layer that is split by its outputs and one that is split by its inputs."""

    def attach(self, hooks):
        attention = hooks.model.traits.root.model.layers[1].self_attn
        for layer in (attention.v_proj, attention.o_proj):
            hooks.change(partial(override, layer, "forward", partial(self.forward, layer)))

    @staticmethod
    def forward(layer, original, x):
        matrix = torch.arange(layer.in_features * layer.out_features, device=x.device).sin() / 5
        return kit.with_update(layer, x, original(x), lambda x: x @ matrix.view(x.shape[-1], -1))


def layers_with_updates(pair):
    pair.agree(logits, Updated())
    pair.agree(logits, Updated(), pk.intervention("ablate", site="blocks.1.hook_v_input", heads=1))


def lora_and_orthogonalise(pair):
    if not find_spec("peft"):
        return print("The next check is skipped: run `pip install peft`.")
    rows = [[5 + n, 9, 20 - n, 6] for n in range(len(TEXTS))]
    removed = pk.intervention("orthogonalise", direction=torch.linspace(-1, 2, tiny.WIDTH))
    pair.of("mixtral").agree(logits, removed)
    pair, found = pair.of("llama"), []
    for model, batch in ((pair.model, rows[pair.own]), (pair.one, rows)):
        with model.intervene(pk.intervention("lora", rank=2), removed):
            optimizer = torch.optim.SGD(model.added.parameters(), lr=0.05)
            for _ in range(2):
                last_logit(model.logits(batch)).mean().backward()
                optimizer.step()
                optimizer.zero_grad()
            saved = [kit.whole(weight) for weight in model.state_dict().values()]
            found.append([logits(model, TEXTS), list(model.added.parameters()), saved])
    close(*found)


def mixed_precision(pair):
    """Passes that run apart compute what FSDP's own do, and leave it able to train."""
    policy = MixedPrecisionPolicy(torch.bfloat16)
    model = pair.of("llama", mp_policy=policy).model
    texts, site = TEXTS[pair.own][:1], "blocks.1.hook_resid_post"
    apart = model.activations(texts, site, pool=None)[site]
    with model.capture(site) as seen:
        model.logits(texts).mean().backward()
    close(apart, seen[site].cpu())
    assert all(p.grad.dtype == torch.float32 for p in model.parameters())


def fsdps_private_names(pair):
    net = pair.of("llama").model.module
    shard = net.lm_head.weight
    assert not internals.fsdp_is_gathered(net) and internals.fsdp_precision(net).param_dtype is None
    assert any(map(internals.is_fsdp_hook, internals.hooks_before(net).values()))
    net.unshard()
    assert internals.fsdp_is_gathered(net)
    assert dict(internals.fsdp_parameters(net))[shard] is net.lm_head.weight
    internals.fsdp_reshard(net)
    assert net.lm_head.weight is shard


def refusals(pair):
    model = pair.model
    if dist.get_world_size() > 1:
        with refused("pk.callback"):
            pk.run({"model": model, "data": TEXTS, "stages": {"read": {"probes": ["loss"]}}})
    if pair.kind == "ddp":
        return
    with refused("cannot be moved"):
        pk.wrap(model.module, dtype="bfloat16")
    with refused("hooks.overwrite"), model.attaching() as hooks:
        hooks.set(model.module.lm_head.weight, "data", torch.zeros(()))
    if pair.kind == "fsdp":
        with refused("part of a loss"):
            model.unembed(torch.zeros(tiny.WIDTH, device=pair.device, requires_grad=True))
        return
    with refused("the same batch"), model.capture(Z):
        model([[5, 6 + dist.get_rank()]])
    from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

    mesh = dist.device_mesh.init_device_mesh(pair.device.type, (dist.get_world_size(),))
    with refused("did not set up"):
        pk.wrap(parallelize_module(nn.Linear(4, 4).to(pair.device), mesh, ColwiseParallel()))

    class Part(nn.Module):
        """It is given one term of a sum over the ranks."""

        def forward(self, x):
            return x

    model = pair.of("llama").model
    mlp = model.module.model.layers[0].mlp
    mlp.part = Part()
    mlp.down_proj.register_forward_pre_hook(lambda _, args: (mlp.part(args[0].sum(-1)), None)[1])
    with refused("could not put"), model.capture("model.layers.0.mlp.part"):
        model(TEXTS)


FOR_ALL = (
    *(edits_and_captures, a_head_is_the_models_own, units_and_paths, other_families),
    *(random_edits_follow_the_example, donors, decoding_of_unlike_lengths, gradients_and_lenses),
    *(training, edits_of_weights, layers_with_updates, lora_and_orthogonalise, refusals),
    out_of_memory_on_one_rank,
)
CHECKS = {
    "ddp": (*FOR_ALL, plain_modules),
    "fsdp": (*FOR_ALL, plain_modules, mixed_precision, fsdps_private_names, every_intervention),
    "tp": (*FOR_ALL, every_intervention),
}


def one_rank(rank, count, kind_of_device, folder, names):
    """The first failure ends all ranks, since they may be out of step after it."""
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE=str(count))
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    os.environ.update(GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback)
    warnings.simplefilter("ignore")
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    torch.set_num_threads(1)
    device, backend = torch.device("cpu"), "gloo"
    if kind_of_device == "cuda":
        device, backend = torch.device("cuda", rank), "nccl"
        torch.cuda.set_device(device)
    store = (folder / f"store-{kind_of_device}").as_uri()
    dist.init_process_group(backend, store, timedelta(seconds=120), count, rank)
    for kind, checks in CHECKS.items():
        chosen = [
            c for c in checks if not names or {kind, c.__name__, f"{kind}:{c.__name__}"} & names
        ]
        if not chosen or (kind == "tp" and count == 1):
            continue
        pair = Pair(kind, device, folder)
        for check in chosen:
            name = f"{kind}:{check.__name__} ({count} on {kind_of_device})"
            try:
                check(pair)
            except Exception:
                print(f"FAILED  {name}\n{traceback.format_exc()}", flush=True)
                sys.exit(1)
            if rank == 0:
                print(f"ok      {name}", flush=True)
    dist.destroy_process_group()


def save_models(folder):
    for family, sizes in FAMILIES.items():
        module = tiny.module(
            family, **sizes | {"num_hidden_layers": 2, "vocab_size": len(tiny.VOCABULARY) + 1}
        )
        for name, parameter in module.named_parameters():
            if name.endswith("bias"):
                nn.init.normal_(parameter, std=0.2)
        module.save_pretrained(folder / family)


def main(device, *names):
    transformers.logging.disable_progress_bar()
    gpus = torch.cuda.device_count() if device.startswith("cuda") else 0
    launches = [(min(gpus, 2), "cuda")] if gpus else []
    if gpus < 2:
        launches.append((2, "cpu"))
    with tempfile.TemporaryDirectory() as folder:
        save_models(Path(folder))
        for count, kind in launches:
            if kind == "cpu":
                os.environ["CUDA_VISIBLE_DEVICES"] = ""  # transformers would put its shards there
            arguments = count, kind, Path(folder), set(names)
            torch.multiprocessing.spawn(one_rank, arguments, count)


if __name__ == "__main__":
    main(*sys.argv[1:])
