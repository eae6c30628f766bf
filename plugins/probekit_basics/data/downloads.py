"""A file from the web, which is fetched once and known by its SHA-256."""

import hashlib
import http.client
import re
import urllib.request
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from urllib.parse import unquote, urlsplit

import probekit as pk
from probekit import kit


def shown_url(url: str) -> str:
    """Without its query, which may hold a key."""
    return urlsplit(url)._replace(query="", fragment="").geturl()


def downloaded(url: str, sha256: str, cache: kit.Cache) -> Path:
    """Under the last part of the address, whose suffix says what kind of file it is.

    The run's `cache` may be a temporary one, so it serves only if the user's cannot be written.
    """
    name = re.sub(r"[^\w.-]", "_", unquote(urlsplit(url).path).rpartition("/")[2], flags=re.ASCII)
    file = name[-80:], sha256.lower(), partial(_write, url, sha256.lower())
    try:
        return kit.Cache().file(*file)
    except pk.InputError:
        raise
    except pk.ProbekitError:
        return cache.file(*file)


def _write(url: str, sha256: str, path: Path) -> None:
    found = hashlib.sha256()
    with path.open("wb") as file:
        for part in _parts(url):
            found.update(part)
            file.write(part)
    if found.hexdigest() != sha256:
        raise pk.InputError(
            f"{shown_url(url)} has the SHA-256 {found.hexdigest()}, not {sha256}. The file has "
            "changed, the download was cut short, or the address is that of a page about the file."
        )


def _parts(url: str) -> Iterator[bytes]:
    try:
        with urllib.request.urlopen(url, timeout=60) as response:
            yield from iter(partial(response.read, 1 << 20), b"")
    except (OSError, ValueError, http.client.HTTPException) as error:
        cause = str(error) if isinstance(error, OSError) else type(error).__name__
        raise pk.InputError(f"Could not download {shown_url(url)}: {cause}.") from None
