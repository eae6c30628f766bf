"""`self_clustering`: the four criteria, their terms, and how sure they are."""

from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from itertools import combinations, permutations, starmap
from typing import ClassVar, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from pydantic import NonNegativeInt, field_validator
from scipy.special import stdtrit

import probekit as pk
from probekit import kit
from probekit_basics.decodability.resampling import p_value, shuffles, stated_groups
from probekit_basics.intervals import jackknife_variance
from probekit_identity.objectives import Contrastive
from probekit_identity.states import ROLES, ThreeClasses

CRITERIA = ("crit1", "crit2", "crit3", "crit4")
_TERMS = {f"{kind}_{role}" for kind in ("intra", "attn", "align") for role in ROLES} | {
    f"cross_{x}_{y}" for x, y in permutations(ROLES, 2)
}
_NEEDS = {
    "attn": "an attention pattern. The model has no hook_pattern (for a decoder behind an encoder, "
    "none of its cross-attention): if a module computes the softmax "
    'itself, name it, as `attention: "PATH:softmax"`',
    "align": "the state of soft tokens: `kind: embedding`, and a `site` that they pass through",
}
_COSINES = {"": "raw cosine", "_centred": "centred cosine"}
_ROLE_WORDS = {"self": "the in-group", "alien": "the opposed class", "foil": "the neutral class"}
_TERM_WORDS = {
    "intra": "mean {cosine} between the prompts of {0}",
    "cross": "mean {cosine} between the prompts of {0} and those of {1}",
    "attn": "share of attention that {0} pays to the cache",
    "align": "mean cosine between the states of {0} and the cache's own",
}
Term = tuple[str, *tuple[int, ...]]
"""A kind and the numbers of its classes, in order: `("intra", 0)`, `("cross", 0, 2)`."""


class Sample(NamedTuple):
    """One row a prompt, in float64."""

    hidden: np.ndarray
    scalars: dict[str, np.ndarray]
    """By the kind of term that their class means are."""

    def take(self, rows: np.ndarray) -> "Sample":
        return Sample(self.hidden[rows], {kind: v[rows] for kind, v in self.scalars.items()})

    def unit(self, centred: bool) -> "Sample":
        """With hidden states of length 1. Centring first removes what all prompts share."""
        hidden = self.hidden - self.hidden.mean(0) if centred else self.hidden
        lengths = np.linalg.norm(hidden, axis=1, keepdims=True)
        return Sample(hidden / lengths.clip(min=1e-12), {} if centred else self.scalars)

    def terms(self, labels: np.ndarray) -> dict[Term, float]:
        """Of a `unit` sample. Sums over classes give every mean cosine without forming the pairs."""
        members = (labels == np.arange(3)[:, None]).astype(float)
        sizes, sums = members.sum(1), members @ self.hidden
        dots, diagonal = sums @ sums.T, members @ np.einsum("nd,nd->n", self.hidden, self.hidden)
        terms: dict[Term, float] = {}
        for x in range(3):
            terms["intra", x] = (dots[x, x] - diagonal[x]) / (sizes[x] * (sizes[x] - 1))
        for x, y in combinations(range(3), 2):
            terms["cross", x, y] = dots[x, y] / (sizes[x] * sizes[y])
        for kind, values in self.scalars.items():
            terms |= {(kind, x): mean for x, mean in enumerate(members @ values / sizes)}
        return terms


class SelfClustering(ThreeClasses, pk.Probe):
    """Does one class of prompts form a cluster? Four criteria, each of which passes above zero.

    `intra_X` is the mean cosine over distinct pairs in class X, `cross_X_Y` that between two
    classes, `attn_X` the attention to the prefix, and `align_X` the cosine with the soft tokens'
    own state. In a formula, `self`, `alien` and `foil` stand for the in-group, its opposed class
    and the neutral one. Each cosine metric comes again as `*_centred`. Intervals are a jackknife
    over the data's groups. A repeated prompt counts once, and joins the groups that hold it.
    Passing does not show that a cache's content matters: swap it.
    """

    columns: ClassVar[tuple[str, ...]] = (
        *("formula", "optimised", "held_out", "groups", "criterion", "role", "other_role", "class"),
    )

    crit1: str = "intra_self - intra_alien"
    """Does the in-group cohere?"""
    crit2: str = "intra_self - cross_self_alien"
    """Is it apart from its opposed class?"""
    crit3: str = "intra_self - cross_self_foil"
    """Does that hold against the neutral class?"""
    crit4: str | None = "attn_self - attn_alien"
    """Does it attend more to the cache? `null` leaves it out, and so does the default without a prefix."""
    permutations: NonNegativeInt = 999
    """Shuffles of the labels, for the one-sided p-values `crit1_p` and so on."""

    @field_validator(*CRITERIA)
    @classmethod
    def _difference(cls, formula: str | None) -> str | None:
        if formula is None:
            return None
        sides = [side.strip() for side in formula.split("-")]
        if len(sides) != 2 or not _TERMS.issuperset(sides):
            raise ValueError(
                f'"{formula}" is not a difference of two terms. The terms are intra_X, cross_X_Y, '
                "attn_X and align_X, where X and Y are two of the roles self, alien and foil"
            )
        return formula

    @property
    def metric_scales(self) -> dict[str, pk.Scale]:  # type: ignore[override]
        cosines = [
            name for name in self.metric_definitions if name.startswith(("intra", "cross", "align"))
        ]
        shares = {f"attn_{x}": pk.Scale(0, 1) for x in self.classes}
        return dict.fromkeys(cosines, pk.Scale(-1, 1)) | shares

    @property
    def metric_definitions(self) -> dict[str, str]:  # type: ignore[override]
        components = "A prompt's place along the first two principal components of the states."
        definitions = dict.fromkeys(("pc1", "pc2"), components)
        definitions["pseudovalue"] = "What one group of prompts adds to a criterion's jackknife."
        for suffix, cosine in _COSINES.items():
            for name in filter(partial(getattr, self), CRITERIA):
                plus, minus = (_in_words(side, cosine) for side in getattr(self, name).split("-"))
                definitions[name + suffix] = f"The {plus}, minus the {minus}."
                definitions[f"{name}{suffix}_p"] = (
                    f"The one-sided p-value of {name}{suffix}, against shuffled labels."
                )
            within = f"The mean {cosine} between the states of two different prompts of one class."
            between = f"The mean {cosine} between the states of prompts of two classes."
            definitions |= {f"intra_{x}{suffix}": within for x in self.classes}
            definitions |= {
                f"cross_{x}_{y}{suffix}": between for x, y in combinations(self.classes, 2)
            }
        for name in definitions:
            if name.endswith("_centred"):
                definitions[name] += " Centring takes the mean of all prompts from each state."
        for x in self.classes:
            definitions[f"attn_{x}"] = "The share of a class's attention that goes to the cache."
            definitions[f"align_{x}"] = "The mean cosine of a class's states with the cache's own."
        return definitions

    def check(self, cell: pk.Cell) -> None:
        self._examples(cell)
        findable = self.site or not cell.model.traits.weightless
        if findable and kit.not_added([self.site or ""]):
            self.hidden_site(cell.model)
        self.attention_sites(cell.model)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        examples, labels, groups = self._examples(cell)
        sample = self._sample(cell, examples)
        self._require_terms(sample, cell.model.prefix_length > 0)
        rows = [*self._rows(cell, sample, labels, groups, centred=False)]
        rows += self._rows(cell, sample, labels, groups, centred=True)
        # The criteria come first, since a report's overview charts the first few metrics.
        yield from sorted(rows, key=lambda row: "formula" not in row)
        if cell.loss is not None:  # arms are compared only if their training has come as far
            yield {"metric": "batch_loss", "value": cell.loss}
        unit = sample.unit(centred=False).hidden
        for axis, values in enumerate(_principal_components(unit), 1):
            for example, label, value in zip(examples, labels, values, strict=True):
                row = {"metric": f"pc{axis}", "value": value, "example": example["id"]}
                yield row | {"class": self.classes[label]}

    def _require_terms(self, sample: Sample, has_prefix: bool) -> None:
        """Only a crit4 that was left at its default may go unmeasured, and only without a prefix."""
        for name in CRITERIA:
            formula = getattr(self, name) or ""
            stated = {name, "attention"} & self.model_fields_set
            for kind, needs in _NEEDS.items():
                if f"{kind}_" in formula and kind not in sample.scalars and (has_prefix or stated):
                    lacking = (
                        needs if has_prefix else "a prefix, such as a cache_swap in this stage"
                    )
                    remedy = "set `crit4: null`" if name == "crit4" else "change the formula"
                    raise pk.InputError(f"{name} is {formula}, which needs {lacking}. Or {remedy}.")

    def _examples(self, cell: pk.Cell) -> tuple[pk.Split, np.ndarray, np.ndarray]:
        """Each class's distinct prompts, with their classes' numbers and their independent units.

        A copy would pair with its original at a cosine of 1, and shuffles would part the two.
        """
        examples, labels = self.labelled(cell.examples)
        inputs = kit.units(pk.Examples({**row, "group": None} for row in examples))
        firsts: dict[tuple[str, str], int] = {}
        for index, prompt in enumerate(zip(inputs, labels, strict=True)):
            firsts.setdefault(prompt, index)
        kept, labels = list(firsts.values()), [label for _, label in firsts]
        for name in self.classes:
            if (count := labels.count(name)) < 2:
                present = sorted({str(label) for label in cell.examples.column(self.label)})
                raise pk.InputError(
                    f'self_clustering needs two prompts of each of `classes`, and "{name}" has '
                    f'{count}. The column "{self.label}" holds: {", ".join(present[:12])}.'
                )
        numbers = np.array([self.classes.index(label) for label in labels])
        units, stated = kit.units(examples), stated_groups(examples)
        names = dict(zip(reversed(units), reversed(stated), strict=True))  # each one's first group
        return examples.take(kept), numbers, np.array([names[units[index]] for index in kept])

    def _sample(self, cell: pk.Cell, examples: pk.Split) -> Sample:
        parts: dict[str, list[torch.Tensor]] = defaultdict(list)
        for batch in examples.batches(cell.batch_size):
            states = self.read(cell, batch)
            parts["hidden"].append(states.hidden)
            if states.attention is not None:
                parts["attn"].append(states.attention)
            if states.identity is not None:
                pair = states.hidden.cpu().double(), states.identity.cpu().double()
                parts["align"].append(F.cosine_similarity(*pair))
        arrays = {k: torch.cat(v).detach().cpu().double().numpy() for k, v in parts.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise pk.ProbekitError("The hidden states hold NaN or infinity. Did training diverge?")
        return Sample(arrays.pop("hidden"), arrays)

    def _rows(
        self, cell: pk.Cell, sample: Sample, labels: np.ndarray, groups: np.ndarray, centred: bool
    ) -> Iterator[pk.Row]:
        objective = cell.objective if isinstance(cell.objective, Contrastive) else None
        trained = objective if cell.step != 0 else None
        inside = objective.roles()[0] if objective else None
        roles = self.roles(inside if inside in self.classes else None)
        order = [self.classes.index(name) for name in roles]
        suffix, unit = "_centred" if centred else "", sample.unit(centred)
        whole = unit.terms(labels)
        names = list(dict.fromkeys(groups))
        kept = [groups != name for name in names]
        # The class with the fewest groups limits what can be known.
        fewest = min(len(set(groups[labels == x])) for x in range(3))
        jackknife = []
        if all(_measurable(labels[rows]) for rows in kept):
            jackknife = [sample.take(rows).unit(centred).terms(labels[rows]) for rows in kept]
        shuffled = shuffles(labels, groups, self.permutations, cell.generator("permutations"))
        null = [unit.terms(draw) for draw in shuffled if _measurable(draw)]
        stated = stated_groups(self.labelled(cell.examples)[0])
        shared = {"groups": fewest, "held_out": trained is None or _held_out(cell, stated)}

        def row(metric: str, value: float, without: list[float], *terms: Term) -> pk.Row:
            words = map(self._words, terms)
            optimised = trained is not None and any(starmap(trained.optimises, words))
            result = {"metric": metric + suffix, "value": value, "optimised": optimised} | shared
            if not without:
                return result
            half = stdtrit(fewest - 1, 0.975) * np.sqrt(jackknife_variance(without))
            return result | {"low": value - half, "high": value + half}

        for name in CRITERIA:
            if getattr(self, name) is None:
                continue
            plus, minus = _terms_of(getattr(self, name), order)
            if plus not in whole or minus not in whole:
                continue
            value = whole[plus] - whole[minus]
            without = [terms[plus] - terms[minus] for terms in jackknife]
            formula = " - ".join("_".join(self._words(term)) for term in (plus, minus))
            yield {**row(name, value, without, plus, minus), "formula": formula}
            if null:
                p = p_value(value, [terms[plus] - terms[minus] for terms in null])
                yield {"metric": f"{name}{suffix}_p", "value": p}
            for group, rest in zip(names, without, strict=False):
                pseudo = {"value": value + (len(names) - 1) * (value - rest), "group": str(group)}
                yield {"metric": "pseudovalue", "criterion": name + suffix} | pseudo
        for term, value in whole.items():
            parts = (ROLES[order.index(x)] for x in term[1:])
            without = [terms[term] for terms in jackknife]
            about = dict(zip(("role", "other_role"), parts, strict=False))
            yield {**row("_".join(self._words(term)), value, without, term), **about}

    def _words(self, term: Term) -> tuple[str, ...]:
        return term[0], *(self.classes[x] for x in term[1:])


def _in_words(term: str, cosine: str) -> str:
    kind, *roles = term.strip().split("_")
    return _TERM_WORDS[kind].format(*(_ROLE_WORDS[role] for role in roles), cosine=cosine)


def _measurable(labels: np.ndarray) -> bool:
    """Whether each class has a pair of prompts."""
    return bool(np.bincount(labels, minlength=3).min() >= 2)


def _terms_of(formula: str, order: list[int]) -> list[Term]:
    words = [side.strip().split("_") for side in formula.split("-")]
    return [(kind, *sorted(order[ROLES.index(role)] for role in roles)) for kind, *roles in words]


def _held_out(cell: pk.Cell, groups: list[str]) -> bool:
    """Whether the measured prompts share neither a group nor a text with the training split."""
    if not {"train", "all"} & set(cell.data.splits):
        return True  # an earlier stage trained on data of its own
    trained, measured = cell.data.split("train"), cell.examples
    if trained is measured or (measured.has("group") and set(stated_groups(trained)) & set(groups)):
        return False
    seen = {str(row.get("ids", row.get("text"))) for row in trained}
    return seen.isdisjoint(str(row.get("ids", row.get("text"))) for row in measured)


def _principal_components(points: np.ndarray) -> np.ndarray:
    """`[2, prompt]` scores. Each axis is turned so that the first prompt is on its positive side."""
    left, sizes, _ = np.linalg.svd(points - points.mean(0), full_matrices=False)
    scores = (left * sizes)[:, :2]
    return (scores * np.where(scores[0] < 0, -1, 1)).T
