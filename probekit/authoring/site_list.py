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
    if Path(name).is_file() or name in shipped():
        spec = load_recipe(name, trust_code=trust_code).cells[0]
        resources, stage = Resources(Cache(cache_folder())), next(iter(spec.stages))
        if (model := resources.model(spec)) is None:
            raise InputError(f"The recipe {name} has no model.")
        cell = resources.cell(spec, stage, model)
        return model.sites(cell.examples.take([0]), **cell.inputs)
    return wrap(name).sites()
