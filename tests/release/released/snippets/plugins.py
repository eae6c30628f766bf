import torch

import probekit as pk


class Clamp(pk.Edit):
    """Limit activations to plus or minus `limit`."""

    limit: float
    """Each field is an option, checked by pydantic. This string documents it."""

    def edit(self, x: torch.Tensor, context: pk.Context) -> torch.Tensor:
        return x.clamp(-self.limit, self.limit)


class Blend(pk.Edit):
    """Move activations towards those of the text in the column `source`."""

    source: str
    share: float

    def edit(self, x, context):
        donor, lengths = context.donor(context.examples.column(self.source), align="end")
        return torch.lerp(x, donor, self.share)


model = pk.wrap("distilbert/distilgpt2")
pairs = [{"text": "The capital of France is", "other": "Italy's capital is"}]
blend = Blend(site="blocks.5.hook_resid_post", positions=-1, source="other", share=1)
with torch.no_grad():
    with model.intervene(blend):
        blended = model.logits(pairs)[0, -1]
    assert torch.allclose(blended, model.logits("Italy's capital is")[0, -1], atol=1e-3)


class Adapter(pk.Intervention):
    """A trainable low-rank branch at a site."""

    site: str
    width: int
    rank: int = 4

    def build(self, model, data, generator):
        down, up = torch.nn.Linear(self.width, self.rank), torch.nn.Linear(self.rank, self.width)
        return torch.nn.Sequential(down, up)

    def attach(self, hooks):
        hooks.edit(self.site, lambda x, context: x + context.built(x))


class Size(pk.Probe):
    """The norm of a site at each example's last token."""

    metrics = ("norm",)  # lets `probekit check` catch a misspelt claim
    site: str

    def measure(self, cell):
        x = cell.model.activations(cell.examples, self.site)[self.site]
        for example, norm in zip(cell.examples, x.norm(dim=-1)):
            yield {"metric": "norm", "value": norm, "example": example["id"]}


site = "blocks.3.hook_mlp_out"
recipe = {
    "model": model,
    "data": ["The cat sat on the", "Hello there"],
    "stages": {"read": {"use": "forward", "probes": [Size(site=site)]}},
    "interventions": [{"use": Clamp, "site": site, "limit": {"sweep": [0.1, 1]}}],
}
result = pk.run(recipe)
assert result.rows("norm", limit=0.1)["value"].max() <= 0.1 * 768**0.5


class Preference(pk.Readout):
    """The logit of `token` minus that of `other`, after the prompt."""

    metrics = ("preference",)
    token: str
    other: str

    def request(self, model):
        return pk.Request(positions=(-1,))

    def candidates(self, model, examples):
        [token], [other] = model.encode([self.token, self.other], special=False)
        return torch.tensor([[token, other]] * len(examples))

    def read(self, reading):
        logits = reading.logits[:, 0]  # [batch, 2]: the one position, and the two candidates
        yield {"metric": "preference", "value": logits[:, 0] - logits[:, 1]}


preference = Preference(token=" floor", other=" moon")
result = pk.run(recipe | {"stages": {"read": {"use": "forward", "probes": [preference]}}})
print(result.rows("preference")[["limit", "example", "value"]])


grads = model.gradients(recipe["data"], site, pk.Metric(use=preference))


class Words(pk.Probe):
    """How many words each output has."""

    metrics = ("words",)

    def check(self, cell):
        if not cell.generates:
            raise pk.InputError("words needs a `generate` stage.")

    def measure(self, cell):
        for each in cell.outputs:
            count = len(each["output"].split())
            yield {"metric": "words", "value": count, "example": each["example"]}


write = {"use": "generate", "max_new_tokens": 4, "probes": [Words()]}
print(pk.run(recipe | {"stages": {"write": write}}).rows("words")["value"])


import altair as alt


class ByLimit(pk.Analysis):
    """The preference at each limit."""

    def analyse(self, result):
        rows = result.rows("preference")[["limit", "example", "value"]]
        means = rows.groupby("limit", as_index=False)["value"].mean()

        def line(frame):
            return alt.Chart(frame).mark_line(point=True).encode(x="limit:Q", y="value:Q")

        yield pk.Table("Means", means)
        yield pk.Chart("Mean preference", line(means), caption="Over all examples.")
        charts = {name: line(own) for name, own in rows.groupby("example")}
        yield pk.Charts("Each example", "Example", charts)


stages = {"read": {"use": "forward", "probes": [preference]}}
result = pk.run(recipe | {"stages": stages, "analyses": [ByLimit()]})
print(result.tables["Means"])


spec = result.figures["Mean preference"].spec
assert spec["encoding"]["x"]["field"] == "limit"
points = spec["datasets"][spec["data"]["name"]]
assert [point["limit"] for point in points] == [0.1, 1]


class Broken(pk.Probe):
    def measure(self, cell):
        yield {"metric": "ratio", "value": 1 / 0}


failed = pk.run(recipe | {"stages": {"read": {"probes": [Broken()]}}})
print(failed.cells[["cell", "status", "error"]])
assert "ZeroDivisionError" in failed.run["cells"][0]["traceback"]


def by_hand(module):
    return module.transformer.h[3].mlp.register_forward_hook(lambda _, __, x: x.clamp(-0.1, 0.1))


pk.testing.check(
    model,
    ["The cat sat on the", "Hello there"],
    Clamp(site=site, limit=0.1),
    neutral=Clamp(site=site, limit=1e9),
    oracle=by_hand,
)
