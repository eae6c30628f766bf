"""The type of an option that names something on the Hugging Face hub, or a folder."""

from typing import Annotated

from pydantic import AfterValidator, ValidationInfo

from probekit import kit


def _folder_or_name(name: str, info: ValidationInfo) -> str:
    """A folder beside the recipe wins over a hub name."""
    folder = kit.beside_recipe(name, info)
    return str(folder) if name and folder.is_dir() else name


HubName = Annotated[str, AfterValidator(_folder_or_name)]
