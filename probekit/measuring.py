"""`measure`: the short way to write a recipe of one `forward` stage, and run it."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from probekit.components.datasets import Dataset
from probekit.data.data import Data
from probekit.encoding.inputs import as_examples
from probekit.ground.errors import InputError
from probekit.recipe.recipe import Recipe, load_recipe
from probekit.results.result import Result
from probekit.running import execute, with_warnings
from probekit.wrapping import wrap

_STAGE = "measure"


def measure(
    model: Any,
    inputs: Any,
    *probes: Any,
    axes: Mapping[str, Any] | None = None,
    interventions: Any = (),
    **stage: Any,
) -> Result:
    """Run probes on texts, token ids or rows, under whatever block is open. The result draws itself.

        pk.measure(model, "The Eiffel Tower is in", "top_tokens", "logit_lens")

    A probe is a name, or a mapping with `use` and its options. `axes` and `interventions` are those
    of a recipe. Other keywords are options of its `forward` stage, such as `keep` or `batch_tokens`.
    """
    listed = [one for given in probes for one in _several(given)]
    if not listed:
        raise InputError('Name a probe after the inputs: pk.measure(model, text, "top_tokens").')
    written = {"model": wrap(model), "data": _data(inputs)}

    def recipe_of(probes: Sequence[Any], **more: Any) -> Recipe:
        stages = {_STAGE: {**stage, "use": "forward", "probes": list(probes)}}
        stated = {key: value for key, value in more.items() if value not in (None, [])}
        return load_recipe(written | {"stages": stages} | stated)

    recipe = recipe_of(listed, axes=axes, interventions=_several(interventions))
    first = recipe.cells[0].stages[_STAGE]
    if not recipe.axes and (added := [c for probe in first.probes for c in probe.companions()]):
        recipe = recipe_of([*listed, *added], interventions=_several(interventions))
    result = _finished(recipe)
    result.pictures_only = True
    same_probes = all(cell.stages[_STAGE] is first for cell in recipe.cells)
    if recipe.axes and same_probes and first.readouts:
        with suppress(InputError):  # a probe may read what a swept intervention adds
            result.unswept = _finished(recipe_of(first.readouts, interventions=_unswept(recipe)))
    return with_warnings(result)


def _several(given: Any) -> list[Any]:
    if given is None:
        return []
    return list(given) if isinstance(given, list | tuple) else [given]


def _data(inputs: Any) -> Any:
    """Texts and rows become examples here, so that a recipe's `$name` means nothing in them."""
    if isinstance(inputs, Mapping) and {"text", "ids", "input"} & inputs.keys():
        return as_examples([inputs])
    return inputs if isinstance(inputs, Mapping | Data | Dataset) else as_examples(inputs)


def _unswept(recipe: Recipe) -> list[Any]:
    """The interventions that no axis reaches. They keep their ids, which seed their draws."""
    return [
        item.model_copy(update={"id": name})
        for name, item in recipe.cells[0].interventions.items()
        if len(recipe.cells) > 1
        and all(cell.interventions.get(name) is item for cell in recipe.cells)
    ]


def _finished(recipe: Recipe) -> Result:
    """If no cell gives anything, there is no result to look at, and the first failure is raised."""
    result = execute(recipe, None, workers=1, share=True, fresh=False, ray=None)
    if len(result.failures) == len(recipe.cells):
        message, traceback = next(iter(result.failures.values()))
        error = InputError(message)
        if traceback:
            error.add_note(traceback)
        raise error
    return result
