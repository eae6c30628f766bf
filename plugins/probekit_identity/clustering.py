"""`self_clustering`: the four criteria, their terms, and how sure they are."""

from collections.abc import Iterator
from itertools import permutations
from typing import ClassVar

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
from probekit_identity.terms import Sample, Term, measurable

CRITERIA = ("crit1", "crit2", "crit3", "crit4")
_TERMS = {f"{kind}_{role}" for kind in ("intra", "attn", "align") for role in ROLES} | {
    f"cross_{x}_{y}" for x, y in permutations(ROLES, 2)
}


class SelfClustering(ThreeClasses, pk.Probe):
    """Does one class of prompts form a cluster? Four criteria, each of which passes above zero.

    `intra_X` is the mean cosine over distinct pairs in class X, `cross_X_Y` that between two
    classes, `attn_X` the attention to the prefix, and `align_X` the cosine with the soft tokens'
    own state. In a formula, `self`, `alien` and `foil` stand for the in-group, its opposed class
    and the neutral one. Each cosine metric comes again as `*_centred`. Intervals are a jackknife
    over the data's groups. Passing does not show that a cache's content matters: swap it.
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
    crit4: str = "attn_self - attn_alien"
    """Does it attend more to the cache? Left out when there is no prefix or no attention pattern."""
    permutations: NonNegativeInt = 999
    """Shuffles of the labels, for the one-sided p-values `crit1_p` and so on."""

    @field_validator(*CRITERIA)
    @classmethod
    def _difference(cls, formula: str) -> str:
        sides = [side.strip() for side in formula.split("-")]
        if len(sides) != 2 or not _TERMS.issuperset(sides):
            raise ValueError(
                f'"{formula}" is not a difference of two terms. The terms are intra_X, cross_X_Y, '
                "attn_X and align_X, where X and Y are two of the roles self, alien and foil"
            )
        return formula

    def check(self, cell: pk.Cell) -> None:
        self._examples(cell)
        if kit.not_added([self.site or ""]):
            self.hidden_site(cell.model)
        self.attention_sites(cell.model)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        examples, labels = self._examples(cell)
        groups = np.array(stated_groups(examples))
        sample = self._sample(cell, examples)
        trained = None
        if isinstance(cell.objective, Contrastive) and cell.step != 0:
            trained = cell.objective
        rows = [
            row
            for centred in (False, True)
            for row in self._rows(cell, trained, sample, labels, groups, centred)
        ]
        # The criteria come first, since a report's overview charts the first few metrics.
        yield from sorted(rows, key=lambda row: "formula" not in row)
        unit = sample.unit(centred=False).hidden
        for axis, values in enumerate(_principal_components(unit), 1):
            for example, label, value in zip(examples, labels, values, strict=True):
                row = {"metric": f"pc{axis}", "value": value, "example": example["id"]}
                yield row | {"class": self.classes[label]}

    def _examples(self, cell: pk.Cell) -> tuple[pk.Split, np.ndarray]:
        examples, labels = self.labelled(cell.examples)
        for name in self.classes:
            if (count := labels.count(name)) < 2:
                present = sorted({str(label) for label in cell.examples.column(self.label)})
                raise pk.InputError(
                    f'self_clustering needs two prompts of each of `classes`, and "{name}" has '
                    f'{count}. The column "{self.label}" holds: {", ".join(present[:12])}.'
                )
        return examples, np.array([self.classes.index(label) for label in labels])

    def _sample(self, cell: pk.Cell, examples: pk.Split) -> Sample:
        parts: dict[str, list[torch.Tensor]] = {}
        for batch in examples.batches(cell.batch_size):
            states = self.read(cell, batch)
            parts.setdefault("hidden", []).append(states.hidden)
            if states.attention is not None:
                parts.setdefault("attn", []).append(states.attention)
            if states.identity is not None:
                cosines = F.cosine_similarity(
                    states.hidden.cpu().double(), states.identity.cpu().double()
                )
                parts.setdefault("align", []).append(cosines)
        arrays = {k: torch.cat(v).detach().cpu().double().numpy() for k, v in parts.items()}
        if not all(np.isfinite(array).all() for array in arrays.values()):
            raise pk.ProbekitError("The hidden states hold NaN or infinity. Did training diverge?")
        return Sample(arrays.pop("hidden"), arrays)

    def _rows(
        self,
        cell: pk.Cell,
        trained: Contrastive | None,
        sample: Sample,
        labels: np.ndarray,
        groups: np.ndarray,
        centred: bool,
    ) -> Iterator[pk.Row]:
        order = [self.classes.index(name) for name in self.roles(self._trained_group(cell))]
        suffix, unit = "_centred" if centred else "", sample.unit(centred)
        whole = unit.terms(labels)
        names = list(dict.fromkeys(groups))
        kept = [groups != name for name in names]
        # The class with the fewest groups limits what can be known.
        fewest = min(len(set(groups[labels == x])) for x in range(3))
        jackknife = []
        if all(measurable(labels[rows]) for rows in kept):
            jackknife = [sample.take(rows).unit(centred).terms(labels[rows]) for rows in kept]
        shuffled = shuffles(labels, groups, self.permutations, cell.generator("permutations"))
        null = [unit.terms(draw) for draw in shuffled if measurable(draw)]
        shared = {"groups": fewest, "held_out": trained is None or _held_out(cell, groups)}

        def row(metric: str, value: float, without: list[float], *terms: Term) -> pk.Row:
            optimised = trained is not None and any(
                trained.optimises(*self._words(term)) for term in terms
            )
            result = {"metric": metric + suffix, "value": value, "optimised": optimised} | shared
            if not without:
                return result
            half = stdtrit(fewest - 1, 0.975) * np.sqrt(jackknife_variance(without))
            return result | {"low": value - half, "high": value + half}

        for name in CRITERIA:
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
            roles = (ROLES[order.index(x)] for x in term[1:])
            yield {
                **row(
                    "_".join(self._words(term)), value, [terms[term] for terms in jackknife], term
                ),
                **dict(zip(("role", "other_role"), roles, strict=False)),
            }

    def _trained_group(self, cell: pk.Cell) -> str | None:
        if not isinstance(cell.objective, Contrastive):
            return None
        inside = cell.objective.roles()[0]
        return inside if inside in self.classes else None

    def _words(self, term: Term) -> tuple[str, ...]:
        return term[0], *(self.classes[x] for x in term[1:])


def _terms_of(formula: str, order: list[int]) -> list[Term]:
    words = [side.strip().split("_") for side in formula.split("-")]
    return [(kind, *sorted(order[ROLES.index(role)] for role in roles)) for kind, *roles in words]


def _held_out(cell: pk.Cell, groups: np.ndarray) -> bool:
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
