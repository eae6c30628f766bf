"""The `probekit` command. Each subcommand imports what it needs, so `--help` answers at once."""

import io
import json
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from probekit.ground import storage
from probekit.ground.digests import digest
from probekit.ground.errors import InputError, cause
from probekit.ground.words import printable
from probekit.version import __version__

if TYPE_CHECKING:
    from probekit.recipe.recipe import Recipe

_FAILED, _BAD_INPUT, _INTERRUPTED = 1, 2, 130


class _Command(click.Command):
    """Errors become one plain message and an exit status."""

    def __init__(self, *args: Any, **options: Any) -> None:
        super().__init__(*args, **options)
        flag = click.Option(["--traceback"], is_flag=True, help="Show where an error arose.")
        self.params.append(flag)

    def invoke(self, context: click.Context) -> Any:
        context.meta["traceback"] = context.params.pop("traceback")
        try:
            return super().invoke(context)
        except KeyboardInterrupt:
            again = "run the same command"
            if context.params.get("fresh"):
                again += " without --fresh"
            click.echo(f"\nStopped. Finished work is kept: {again} to go on.", err=True)
            sys.exit(_INTERRUPTED)
        except BrokenPipeError:
            raise
        except Exception as error:  # a plugin may raise anything
            if context.meta["traceback"]:
                sys.excepthook(type(error), error, error.__traceback__)
            click.echo(f"Error: {printable(cause(error))}", err=True)
            sys.exit(_BAD_INPUT if isinstance(error, InputError) else _FAILED)


class _Group(click.Group):
    command_class, group_class = _Command, type


@click.group(cls=_Group, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, message="probekit %(version)s")
def main() -> None:
    """Controlled experiments on PyTorch models.

    Start with `probekit run mask_low`, or write your own with `probekit new recipe NAME`.
    """
    if isinstance(sys.stdout, io.TextIOWrapper):  # a terminal may lack a user's characters
        sys.stdout.reconfigure(errors="backslashreplace")


def _recipe_parameters() -> list[click.Parameter]:
    changes = "Replace a value: KEY is a dotted path, VALUE is YAML."
    device = "cpu, cuda, cuda:N or mps, in place of the model's."
    trust = "Let the recipe run the Python code that it names."
    return [
        click.Argument(["recipe"]),
        click.Option(["--set", "changes"], multiple=True, metavar="KEY=VALUE", help=changes),
        click.Option(["--device"], metavar="D", help=device),
        click.Option(["--trust-code"], is_flag=True, help=trust),
        click.Option(["--allow-api"], is_flag=True, help="Let a run send texts to a server."),
    ]


def _load(recipe: str, changes: Iterable[str], device: str | None, trust_code: bool) -> "Recipe":
    from probekit.recipe.parsing import parse
    from probekit.recipe.recipe import load_recipe

    pairs = []
    for change in changes:
        key, equals, value = change.partition("=")
        if not equals:
            raise InputError(f'--set takes KEY=VALUE, such as "seeds=[0]", not "{change}".')
        pairs.append((key.strip(), parse(value, f"set {key}")))
    return load_recipe(recipe, pairs, device, trust_code)


def _say(lines: Iterable[object]) -> None:
    for line in lines:
        click.echo(printable(line))


@main.command(params=_recipe_parameters())
@click.option("--out", type=Path, metavar="DIR", help="The result folder. Default: runs/<recipe>.")
@click.option(
    "--workers", type=click.IntRange(1), metavar="N", help="Processes. Default: as many as help."
)
@click.option("--no-share", is_flag=True, help="Run every cell alone, with no cache, as a check.")
@click.option("--fresh", is_flag=True, help="Ignore all stored and cached work.")
@click.option(
    "--replace",
    is_flag=True,
    help="Remove another recipe's result, or saved weights that this run will not make again.",
)
@click.option(
    "--ray", metavar="ADDRESS", help="Run the jobs on this Ray cluster, or on a `local` one."
)
def run(
    out: Path | None,
    workers: int | None,
    no_share: bool,
    fresh: bool,
    replace: bool,
    ray: str | None,
    allow_api: bool,
    **named: Any,
) -> None:
    """Run a recipe and write its report. Running it again resumes.

    RECIPE is a file, or the name of a shipped recipe. The exit status is 0 when every cell ran,
    1 when one failed, and 2 for bad input.
    """
    from probekit.report.terminal import show
    from probekit.results.folder import Folder
    from probekit.running import execute

    recipe = _load(**named)
    changes = [*named["changes"], *filter(None, [named["device"]])]
    if out is None:
        variant = f"-{digest(changes)[:6]}" if changes else ""
        out = Path("runs", recipe.name + variant + ("-alone" if no_share else ""))
        if not replace:
            Folder(out).require_same_file(recipe.path)
    result = execute(recipe, out, workers, not no_share, fresh, ray, True, replace, allow_api)
    show(result, click.get_current_context().meta["traceback"])
    if any(cell["status"] == "failed" for cell in result.run["cells"]):
        sys.exit(_FAILED)
    if result.run["problems"]:
        sys.exit(_BAD_INPUT)


@main.command(params=_recipe_parameters())
@click.option("--tokens", is_flag=True, help="Show the first examples as the model is fed them.")
def check(tokens: bool, allow_api: bool, **named: Any) -> None:
    """Validate a recipe without loading weights, and list its cells and their shared work."""
    from probekit.execution.checking import summarise

    _say(summarise(_load(**named), tokens))


@main.command()
@click.argument("folder", type=Path, metavar="DIR")
def report(folder: Path) -> None:
    """Rebuild the report and the figures from stored results."""
    from probekit.report.terminal import show
    from probekit.results.folder import Folder

    show(Folder(folder).rebuild_report())


@main.command()
@click.argument("folders", type=Path, nargs=-1, required=True, metavar="A B ...")
@click.option(
    "--out",
    type=Path,
    default="comparison.html",
    show_default=True,
    metavar="FILE",
    help="The page to write.",
)
def compare(folders: tuple[Path, ...], out: Path) -> None:
    """Say what differs between result folders, and write a page with their charts overlaid."""
    from probekit import comparing
    from probekit.report.terminal import show_tables

    comparison = comparing.compare(*folders)
    show_tables(comparison.differences)
    comparison.save(out)
    _say([f"Comparison: {out}"])


@main.command()
@click.argument("name", required=False)
@click.option("--markdown", is_flag=True, help="Write every plugin and option as a reference page.")
def plugins(name: str | None, markdown: bool) -> None:
    """List what is installed and from which package, or show one plugin's options."""
    from probekit.authoring import reference

    if markdown:
        _say(reference.markdown())
    else:
        _say(reference.details(name) if name else reference.overview())


@main.command()
@click.argument("model")
@click.option("--trust-code", is_flag=True, help="Let a recipe run the Python code that it names.")
def sites(model: str, trust_code: bool) -> None:
    """List a model's sites and their shapes.

    MODEL is a Hugging Face name or folder, or a recipe, whose first cell's model is meant.
    """
    from probekit.authoring.site_list import sites_of

    _say([sites_of(model, trust_code)])


@main.command()
@click.argument("kind", type=click.Choice(["recipe", "plugin"]))
@click.argument("name")
def new(kind: str, name: str) -> None:
    """Write a recipe, or an installable plugin package, to start from."""
    from probekit.authoring import scaffold

    _say((scaffold.recipe if kind == "recipe" else scaffold.plugin)(name))


@main.command()
def schema() -> None:
    """Print the JSON Schema of recipes, with the installed plugins, for editors."""
    from probekit.authoring.schema import recipe_schema

    click.echo(json.dumps(recipe_schema(), indent=1))


@main.group()
def cache() -> None:
    """Trained stages and tokenized data that runs share."""


@cache.command("list")
def list_cache() -> None:
    """List the cached files."""
    sizes = {file: file.stat().st_size / 1e6 for file in storage.cached_files()}
    _say(f"{size:10.1f} MB  {file.parent.name}/{file.name}" for file, size in sizes.items())
    _say([f"{sum(sizes.values()):10.1f} MB in {storage.cache_folder()}"])


@cache.command()
def clear() -> None:
    """Delete the cached files that no run is using. Result folders stay whole."""
    deleted, in_use = storage.clear_cache()
    _say([f"Deleted {deleted} files from {storage.cache_folder()}."])
    if in_use:
        _say([f"Left {in_use} that a run is using."])
