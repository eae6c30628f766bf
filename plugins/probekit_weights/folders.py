"""An exported folder: written whole or not at all, free of paths, and known again by its manifest."""

import hashlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import probekit as pk

MANIFEST = "probekit_export.json"
_PLACES = ("_path", "_file", "_dir", "_folder")
_KEYS = ("token", "use_auth_token", "proxies")


@contextmanager
def replacing(folder: Path, trained_lora: bool) -> Iterator[Path]:
    """An empty folder, which takes the place of `folder` once the block has succeeded."""
    _require_ours(folder)
    if _manifest(folder).get("trained_lora") and not trained_lora:
        raise pk.InputError(
            f"{folder} holds a trained LoRA, and would be replaced by a model without one. To go on "
            "from a saved LoRA, use pk.load_added. Else choose another path, or delete that folder."
        )
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        aside = Path(tempfile.mkdtemp(prefix=".unfinished-export-", dir=folder.parent))
        new, old = aside / "new", aside / "old"
        try:
            new.mkdir()
            yield new
            manifest = {"files": _digests(new), "trained_lora": trained_lora}
            (new / MANIFEST).write_text(json.dumps(manifest, indent=1), "utf-8")
            with suppress(OSError):  # not every file system has modes
                for file in filter(Path.is_file, new.rglob("*")):
                    file.chmod(new.stat().st_mode & 0o666)  # a new folder shows the umask
            _require_ours(folder)
            if folder.exists():
                folder.rename(old)
            new.rename(folder)
        finally:
            if old.exists() and not folder.exists():
                old.rename(folder)
            shutil.rmtree(aside, ignore_errors=True)
    except OSError as error:
        raise pk.ProbekitError(f"Could not write {folder}: {error.strerror or error}.") from error


def _require_ours(folder: Path) -> None:
    """It may be absent or empty, or hold nothing but unchanged files of an earlier export."""
    if not folder.exists():
        return
    if not folder.is_dir():
        raise pk.InputError(f"{folder} is a file, and export writes a folder. Choose another path.")
    written: dict[str, str] = {}
    with suppress(ValueError, KeyError, TypeError):
        written = dict(_manifest(folder)["files"])
    for file in sorted(folder.rglob("*")):
        name = file.relative_to(folder).as_posix()
        if (written and name == MANIFEST) or any(n.startswith(f"{name}/") for n in written):
            continue
        if name not in written or not file.is_file() or _digest(file) != written[name]:
            raise pk.InputError(
                f'{folder} holds "{name}", which export did not write or which has changed since. '
                "Choose another path, or delete that folder."
            )


def _manifest(folder: Path) -> dict[str, Any]:
    with suppress(OSError, ValueError, TypeError):
        return dict(json.loads((folder / MANIFEST).read_bytes()))
    return {}


def _digests(folder: Path) -> dict[str, str]:
    files = sorted(filter(Path.is_file, folder.rglob("*")))
    return {file.relative_to(folder).as_posix(): _digest(file) for file in files}


def _digest(file: Path) -> str:
    with file.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest()


def withhold_private(folder: Path) -> None:
    """Libraries note in their configurations where a thing was loaded from, and with which options."""
    for file in folder.rglob("*config.json"):
        settings = json.loads(file.read_bytes())
        if (public := _public(settings)) != settings:
            file.write_text(json.dumps(public, indent=2) + "\n", "utf-8")


def _public(value: Any) -> Any:
    if isinstance(value, list):
        return [_public(part) for part in value if not _is_place(part)]
    if isinstance(value, dict):
        return {key: _public(part) for key, part in value.items() if not _is_private(key, part)}
    return value


def _is_private(key: str, value: Any) -> bool:
    if key == "base_model_name_or_path":  # export gives only a name on the hub
        return False
    return key in _KEYS or (key.endswith(_PLACES) and isinstance(value, str)) or _is_place(value)


def _is_place(value: Any) -> bool:
    """A token such as `/` or `/think` is none."""
    if not isinstance(value, str):
        return False
    return value.startswith("~/") or (Path(value).is_absolute() and len(Path(value).parts) > 2)
