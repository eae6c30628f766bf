"""What `probekit sites` lists."""

from pathlib import Path

from probekit.execution.resources import Resources
from probekit.ground.errors import InputError
from probekit.ground.storage import Cache, cache_folder
from probekit.recipe.parsing import shipped
from probekit.recipe.recipe import load_recipe
from probekit.runner.listing import SiteList
from probekit.wrapping import wrap


def sites_of(name: str, trust_code: bool) -> SiteList:
    if not Path(name).is_file() and name not in shipped():
        return wrap(name).sites()
    spec = load_recipe(name, trust_code=trust_code).cells[0]
    resources = Resources(Cache(cache_folder()))
    model = resources.model(spec)
    if model is None:
        raise InputError(f"The recipe {name} has no model.")
    cell = resources.cell(spec, next(iter(spec.stages)), model)
    return model.sites(cell.examples.take([0]), **cell.inputs)
