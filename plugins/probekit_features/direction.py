"""Finding the direction that tells two sets of examples apart."""

from collections.abc import Iterator
from typing import Annotated, ClassVar, Literal, Self

import torch
from pydantic import Field, NonNegativeInt, PositiveFloat, model_validator
from torch import Tensor

import probekit as pk
from probekit import kit
from probekit_basics.edits.steering import Side, examples_of
from probekit_basics.positions import check_spans
from probekit_basics.readouts.logits import Positions

_AT_ONCE = 256  # examples whose pooled activations are held


class Direction(pk.Probe):
    """The artifact `direction`, from the stage's own examples, for `add` and `project` to use later.

    Its tensor is `vector`; with several sites there is one for each, named by the site. The metric
    `direction_norm` is its length.
    """

    metrics: ClassVar = ("direction_norm",)
    metric_definitions: ClassVar = {
        "direction_norm": "The length of the direction that was found.",
    }
    columns: ClassVar = ("direction_site",)
    makes: ClassVar = ("direction",)

    site: Annotated[pk.Many[str], Field(min_length=1)]
    """The sites at which to find it."""
    toward: Side
    """A column of the data; the values that pick examples from it, `{label: 1}`; or several texts."""
    away: Side
    """The other side of the contrast, written like `toward`."""
    method: Literal["means", "pca", "probe"] = "means"
    """`means`: the difference of the means. `pca`: the first component of the paired differences,
    not centred, of length 1. `probe`: the weights of `decodability`'s classifier, in the site's own units."""
    pool: Literal["mean", "last"] = "last"
    """Over each example's tokens at `positions`."""
    positions: Positions = None
    """The tokens that are pooled. Default: the whole prompt."""
    shuffled: NonNegativeInt | None = None
    """The control: first shuffle which side each example is on, by the draw of this number."""
    C: PositiveFloat = 1
    """For `probe`: scikit-learn's inverse strength of the L2 penalty."""

    @model_validator(mode="after")
    def _a_real_control(self) -> Self:
        if self.method == "pca" and self.shuffled is not None:
            raise ValueError(
                "pca finds the same direction whichever side of a pair is which, so `shuffled` is "
                "no control for it. Use `random` in `add` or `project`"
            )
        return self

    def unused_options(self) -> dict[str, str]:
        return {} if self.method == "probe" else {"C": "the method is not `probe`"}

    def check(self, cell: pk.Cell) -> None:
        cell.model.find_sites(kit.not_added(self.site))
        for side in self._sides(cell):
            cell.model.prompt_ids(side)
            check_spans(cell.model, side, self.positions or ())

    def fitted_on(self, cell: pk.Cell) -> list[pk.Split]:
        columns = [s for s in (self.toward, self.away) if not isinstance(s, dict) and len(s) == 1]
        return [*self._sides(cell), cell.examples] if columns else self._sides(cell)

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row | pk.Artifact]:
        sides = self._sides(cell)
        found = self._of_means(cell, sides) if self.method == "means" else self._fitted(cell, sides)
        vectors = {site: vector.float() for site, vector in found.items()}
        for site, vector in vectors.items():
            yield {"metric": "direction_norm", "value": vector.norm(), "direction_site": site}
        about = {"site": list(vectors) if len(vectors) > 1 else site, "method": self.method}
        if isinstance(self.toward, dict):
            about["toward"] = self.toward  # type: ignore[assignment]
        yield pk.Artifact("direction", vectors if len(vectors) > 1 else {"vector": vector}, about)

    def _pooled(self, cell: pk.Cell, examples: pk.Split) -> dict[str, Tensor]:
        return cell.model.activations(
            examples, self.site, positions=self.positions, pool=self.pool, inputs=cell.inputs
        )

    def _of_means(self, cell: pk.Cell, sides: list[pk.Split]) -> dict[str, Tensor]:
        """It keeps each side's sum, and not its examples' activations."""
        sizes = [len(side) for side in sides]
        first, second = torch.arange(sum(sizes))[:, None].split(sizes)
        toward, _ = self._shuffled(first, second, cell)
        is_toward = torch.isin(torch.arange(sum(sizes)), toward)
        sums: dict[str, Tensor] = {}
        for side, flags in zip(sides, is_toward.split(sizes), strict=True):
            for batch, chosen in zip(side.batches(_AT_ONCE), flags.split(_AT_ONCE), strict=True):
                for site, x in self._pooled(cell, batch).items():
                    both = torch.stack([x[chosen].double().sum(0), x[~chosen].double().sum(0)])
                    sums[site] = sums.get(site, 0) + both
        return {site: both[0] / sizes[0] - both[1] / sizes[1] for site, both in sums.items()}

    def _fitted(self, cell: pk.Cell, sides: list[pk.Split]) -> dict[str, Tensor]:
        toward, away = (self._pooled(cell, side) for side in sides)
        vectors = {}
        for site, x in toward.items():
            shuffled = self._shuffled(x.flatten(1).double(), away[site].flatten(1).double(), cell)
            vectors[site] = self._fit(*shuffled).view(x.shape[1:])
        return vectors

    def _sides(self, cell: pk.Cell) -> list[pk.Split]:
        if self.toward == self.away:
            raise pk.InputError("direction: `toward` and `away` are the same.")
        sides = [
            examples_of(side, cell.examples if cell.data.splits else pk.Examples([]))
            for side in (self.toward, self.away)
        ]
        if self.method == "pca" and not len(sides[0]) == len(sides[1]) > 1:
            raise pk.InputError(
                f"pca needs two or more pairs, and `toward` has {len(sides[0])} examples and `away` "
                f"{len(sides[1])}. They pair up in order."
            )
        return sides

    def _shuffled(self, toward: Tensor, away: Tensor, cell: pk.Cell) -> tuple[Tensor, Tensor]:
        """A pair stays a pair, and half of them change sides."""
        if self.shuffled is None:
            return toward, away
        generator = kit.nth_draw(cell.generator("shuffled"), self.shuffled)
        picked = isinstance(self.toward, dict) or isinstance(self.away, dict)
        if len(toward) == len(away) and not picked:
            stays = torch.randperm(len(toward), generator=generator)[:, None] % 2 == 0
            return toward.where(stays, away), away.where(stays, toward)
        both = torch.cat([toward, away])
        both = both[torch.randperm(len(both), generator=generator)]
        return both[: len(toward)], both[len(toward) :]

    def _fit(self, toward: Tensor, away: Tensor) -> Tensor:
        difference = toward.mean(0) - away.mean(0)
        if torch.equal(toward, away):  # equal sides have no direction
            return difference
        if self.method == "pca":
            first: Tensor = torch.linalg.svd(toward - away, full_matrices=False).Vh[0]
            return first if first @ difference >= 0 else -first
        from sklearn.preprocessing import StandardScaler

        from probekit_basics.decodability.validation import logistic_fit

        x, labels = torch.cat([toward, away]).numpy(), [1] * len(toward) + [0] * len(away)
        scaler = StandardScaler().fit(x)
        classifier = logistic_fit(scaler.transform(x), labels, self.C)
        return torch.from_numpy(classifier.coef_[0] / scaler.scale_)
