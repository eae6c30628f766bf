"""The manual's pages, and the programs in them."""

import json
import re
import shutil
from pathlib import Path

from places import ROOT


def pages_of(root):
    return [root / "README.md", *sorted((root / "docs").rglob("*.md"))]


PAGES = pages_of(ROOT)
GUIDES = [page for page in PAGES if page.parent.name == "guides"]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.MULTILINE | re.DOTALL)


def whole_recipes(page):
    return [block for block in blocks(page, "yaml") if block.startswith("version")]


def python_files(page):
    """The snippets whose first line names a file, as `# net.py` does."""
    named = (re.match(r"# (\w+\.py)\n", snippet) for snippet in blocks(page, "python"))
    return {match[1]: match.string for match in named if match}


def program_of(page):
    """A page's snippets, or a notebook's code cells, in order."""
    if page.suffix == ".md":
        return "\n\n".join(blocks(page, "python"))
    cells = json.loads(page.read_text())["cells"]
    return "\n\n".join("".join(c["source"]) + "\n" for c in cells if c["cell_type"] == "code")


def lay_out(page):
    """Make the working folder a reader's: a clone, with the files that the page says to save."""
    for folder in ("recipes", "docs"):
        shutil.copytree(ROOT / folder, folder)
    for name, code in python_files(page).items():
        Path(name).write_text(code)
    if page in GUIDES and whole_recipes(page):
        Path(f"{page.stem}.yaml").write_text(whole_recipes(page)[0])
