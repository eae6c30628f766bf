"""What `probekit sites` lists."""

from pathlib import Path

from probekit.errors import InputError
from probekit.execution.bench import Bench
from probekit.models.listing import SiteList
from probekit.models.wrapping import wrap
from probekit.recipe.parsing import shipped
from probekit.recipe.recipe import load_recipe
from probekit.storage import Cache, cache_folder


def sites_of(name: str, trust_code: bool) -> SiteList:
    if Path(name).is_file() or name in shipped():
        setup = load_recipe(name, trust_code=trust_code).cells[0]
        bench, stage = Bench(Cache(cache_folder())), next(iter(setup.stages))
        if (model := bench.model(setup)) is None:
            raise InputError(f"The recipe {name} has no model.")
        cell = bench.cell(setup, stage, model)
        return model.sites(cell.examples.take([0]), **cell.inputs)
    return wrap(name).sites()
