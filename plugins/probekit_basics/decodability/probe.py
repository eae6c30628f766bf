"""`decodability`: can a linear classifier read the labels from the activations?"""

import re
from collections.abc import Hashable, Iterator
from typing import Annotated, Any, ClassVar, Literal

import numpy as np
import torch
from pydantic import Field, NonNegativeInt, PositiveFloat
from sklearn.preprocessing import MultiLabelBinarizer
from threadpoolctl import threadpool_limits

import probekit as pk
from probekit import kit
from probekit_basics.decodability import resampling
from probekit_basics.decodability.validation import Validation, assign_folds
from probekit_basics.positions import check_spans
from probekit_basics.readouts.logits import Positions

_FEWEST_GROUPS = 3


class Decodability(pk.Probe):
    """Held-out accuracy of logistic regression on standardised activations, with its controls.

    Folds keep each `group` of the data whole. `accuracy` is that of a site chosen inside each
    fold's training part; the highest `site_accuracy` would overstate it. The controls are
    `majority_accuracy`, `bag_of_tokens_accuracy` and `shuffled_accuracy`. A label that can be
    decoded is not thereby one that the model uses.
    """

    metrics: ClassVar[tuple[str, ...]] = (
        *("accuracy", "accuracy_p", "site_accuracy", "site_chosen", "correct"),
        *("majority_accuracy", "bag_of_tokens_accuracy", "shuffled_accuracy"),
    )
    metric_scales: ClassVar = dict.fromkeys(metrics, pk.Scale(0, 1))
    metric_definitions: ClassVar = {
        "accuracy": (
            "The share of held-out examples whose label a linear classifier reads rightly from "
            "the activations, at a site chosen on the training folds."
        ),
        "accuracy_p": (
            "The p-value of the linear classifier's accuracy, against its accuracies on shuffled "
            "labels."
        ),
        "site_accuracy": "The held-out accuracy of a linear classifier at one site.",
        "site_chosen": "The share of the folds whose training part chose a site as the best.",
        "correct": "1 where the linear classifier labels a held-out example rightly, and else 0.",
        "majority_accuracy": "The accuracy of always answering with the commonest class.",
        "bag_of_tokens_accuracy": (
            "The held-out accuracy of a linear classifier that sees only which tokens a prompt has."
        ),
        "shuffled_accuracy": (
            "The held-out accuracy of the linear classifier when the labels are shuffled."
        ),
    }
    columns: ClassVar[tuple[str, ...]] = ("site", "layer", "fold", "shuffle")

    site: Annotated[pk.Many[str], Field(min_length=1)] | None = None
    """The sites to read; `*` matches within one part. Default: `blocks.*.hook_resid_post`, or with
    an encoder and a decoder `encoder_blocks.*.hook_resid_post`."""
    label: str = "label"
    """The column that holds the class."""
    pool: Literal["mean", "last"] = "last"
    """Over each example's tokens. The activations of a model without tokens are flattened."""
    positions: Positions = None
    """The tokens that are pooled. Default: the whole prompt."""
    folds: Annotated[int, Field(ge=_FEWEST_GROUPS)] = 5
    """Fewer are used if some class occurs in fewer groups."""
    C: PositiveFloat = 1
    """scikit-learn's inverse strength of the L2 penalty."""
    shuffles: NonNegativeInt = 20
    """How often to refit on shuffled labels, at the sites chosen. Each costs one fit a fold."""
    duplicates: Literal["refuse", "drop"] = "refuse"
    """For one input in several groups, which could be both trained and tested on. `drop` keeps it
    in its first group only."""

    def check(self, cell: pk.Cell) -> None:
        for site in cell.model.find_sites(kit.not_added(self._sites(cell.model))):
            if site.pattern:
                raise pk.InputError(
                    f'"{site.name}" has a column for each token, so it cannot serve as features.'
                )
        self._classes(self._distinct(cell)[0])
        check_spans(cell.model, cell.examples, self.positions or ())

    def measure(self, cell: pk.Cell) -> Iterator[pk.Row]:
        self.check(cell)
        examples, tokens = self._distinct(cell)
        labels, groups, fewest = self._classes(examples)
        names = self._sites(cell.model)
        captured = cell.model.activations(
            examples, names, positions=self.positions, pool=self.pool, inputs=cell.inputs
        )
        sites, rounding = list(captured), _rounding(cell.model)
        matrices = [_features(name, captured.pop(name), len(labels), rounding) for name in sites]
        folds = assign_folds(labels, groups, min(self.folds, fewest), cell.seed)
        validation = Validation(folds, self.C)
        generator = cell.generator("labels")
        shuffled = list(resampling.shuffles(labels, groups, self.shuffles, generator, folds))

        def held_out(matrix: Any) -> np.ndarray:
            return validation.correct([matrix] * validation.count, labels[None])[0]

        def score(metric: str, correct: np.ndarray) -> dict[str, Any]:
            low, high = resampling.accuracy_interval(correct, labels, groups)
            return {"metric": metric, "value": correct.mean(), "low": low, "high": high}

        with threadpool_limits(torch.get_num_threads()):
            by_site = np.array([held_out(matrix) for matrix in matrices])
            chosen = validation.choose(matrices, labels)
            null = []
            if shuffled:
                picked = [matrices[site] for site in chosen]
                null = validation.correct(picked, np.array(shuffled)).mean(1).tolist()
            if tokens:
                bag = held_out(MultiLabelBinarizer(sparse_output=True).fit_transform(tokens))
        correct = by_site[np.array(chosen)[folds], np.arange(len(labels))]

        yield score("accuracy", correct)
        for index, name in enumerate(sites):
            layer = re.search(r"(?:^|\.)(\d+)(?:[.:]|$)", cell.model.find_sites(name)[0].long_name)
            where = {"site": name, "layer": int(layer[1])} if layer else {"site": name}
            yield score("site_accuracy", by_site[index]) | where
            yield {"metric": "site_chosen", "value": chosen.count(index) / len(chosen)} | where
        yield score("majority_accuracy", labels == np.bincount(labels).argmax())
        if tokens:
            yield score("bag_of_tokens_accuracy", bag)
        for index, value in enumerate(null):
            yield {"metric": "shuffled_accuracy", "value": value, "shuffle": index}
        if null:
            yield {"metric": "accuracy_p", "value": resampling.p_value(correct.mean(), null)}
        for example, fold, hit in zip(examples, folds.tolist(), correct, strict=True):
            yield {"metric": "correct", "value": bool(hit), "example": example["id"], "fold": fold}

    def _sites(self, model: pk.Model) -> tuple[str, ...]:
        blocks = "encoder_blocks" if model.traits.encoder_decoder else "blocks"
        return self.site or (f"{blocks}.*.hook_resid_post",)

    def _distinct(self, cell: pk.Cell) -> tuple[pk.Split, list[list[int]] | None]:
        """The examples, no input being in two groups, and their token ids if they have any."""
        examples = cell.examples
        tokens = cell.model.prompt_ids(examples)
        inputs = map(tuple, tokens) if tokens else map(_as_bytes, examples.column("input"))
        groups, kept = resampling.stated_groups(examples), []
        firsts: dict[Hashable, int] = {}
        for index, key in enumerate(inputs):
            first = firsts.setdefault(key, index)
            if groups[first] == groups[index]:
                kept.append(index)
            elif self.duplicates == "refuse":
                raise pk.InputError(
                    f"Examples {examples[first]['id']} and {examples[index]['id']} are the same "
                    "input, so one could be trained on and the other tested. Put them in one "
                    "group, or give decodability `duplicates: drop`."
                )
        return examples.take(kept), [tokens[index] for index in kept] if tokens else None

    def _classes(self, examples: pk.Split) -> tuple[np.ndarray, np.ndarray, int]:
        """Class numbers, groups, and in how many groups the rarest class occurs."""
        values = [str(value) for value in examples.column(self.label)]
        names, labels = np.unique(values, return_inverse=True)
        groups = np.array(resampling.stated_groups(examples))
        if len(names) < 2:
            raise pk.InputError(f'Every example has the label "{names[0]}": nothing to decode.')
        spread = np.bincount([label for label, _ in set(zip(labels, groups, strict=True))])
        if spread.min() < _FEWEST_GROUPS:
            raise pk.InputError(
                f'The class "{names[spread.argmin()]}" of the column "{self.label}" occurs in '
                f"{spread.min()} {'groups' if examples.has('group') else 'examples'}, and "
                f"decodability needs each class in at least {_FEWEST_GROUPS}."
            )
        return labels, groups, int(spread.min())


def _as_bytes(value: Any) -> bytes:
    return torch.as_tensor(value).detach().cpu().double().numpy().tobytes()


def _rounding(model: pk.Model) -> float:
    """By how much an activation may differ between batches of other shapes, relative to its size."""
    dtypes = {weight.dtype for weight in model.parameters() if weight.is_floating_point()}
    if torch.is_autocast_enabled(model.device.type):
        dtypes.add(torch.get_autocast_dtype(model.device.type))
    return max([128 * torch.finfo(torch.float32).eps, *(4 * torch.finfo(d).eps for d in dtypes)])


def _features(site: str, value: torch.Tensor, rows: int, rounding: float) -> np.ndarray:
    """A feature that varies by no more than rounding is made constant. Standardising would blow it
    up, and rounding follows a batch's shape, and so the lengths of the prompts."""
    if len(value) != rows:
        raise pk.InputError(f'"{site}" does not have one row for each example.')
    if not value.isfinite().all():
        raise pk.ProbekitError(f'The activations at "{site}" hold NaN or infinity.')
    features = value.reshape(rows, -1).float().numpy()
    centre = features.mean(0, dtype=np.float64)
    size = np.maximum(np.abs(centre), np.median(np.abs(centre)))
    return np.where(features.std(0, dtype=np.float64) > rounding * size, features, np.float32(0))
