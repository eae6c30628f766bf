"""A model behind an OpenAI-compatible server as the judge.

Each reply is stored as it arrives, under a digest of the address, the model and the text. The key
and the address come from the environment, and go into no file and no error.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from threading import Event
from typing import Any

from filelock import FileLock

import probekit as pk
from probekit import kit
from probekit_basics.decoding.rubrics.replies import ReplyReader
from probekit_basics.decoding.rubrics.rubric import TOO_LONG, Score, filled

_Reply = list[dict[str, Any]] | str
"""Its steps, or the reason why it has none."""

_REQUEST: dict[str, Any] = {
    "temperature": 0,
    "max_completion_tokens": 8,
    "logprobs": True,
    "top_logprobs": 20,
}
_RETRIES, _SHORTEST_SECRET = 5, 6
_REFUSED, _EMPTY = "the server refused to judge them", "the server's reply was empty"
_BY_CODE = {"content_filter": _REFUSED, "invalid_prompt": _REFUSED}
_BY_CODE |= {"context_length_exceeded": TOO_LONG}
_MARKUP = re.compile(r"<(?=[|\uff5c]|/?(?:s|bos|eos|think|\w+_\w+)>)|\[(?=/?[A-Z_]{4,}\])")
"""The usual forms of special tokens. Servers of open models take them for such inside a message."""


def address_digest() -> str:
    """An address may hold a password."""
    return _digest(os.environ.get("OPENAI_BASE_URL", "").rstrip("/"))


def require_client() -> None:
    if find_spec("openai") is None:
        raise pk.InputError(
            '`api_model` needs the openai client. In the checkout, run: pip install ".[api]"'
        )


class ServedJudge:
    def __init__(self, name: str, rubric: str, answers: Mapping[str, float]) -> None:
        self._name, self._rubric, self._reader = name, rubric, ReplyReader(answers)

    def scores(
        self, rows: Sequence[Mapping[str, Any]], parallel: int, timeout: float
    ) -> list[Score]:
        texts = [filled(self._rubric, row, _MARKUP) for row in rows]
        stored = {text: _stored(self._file(text)) for text in dict.fromkeys(texts)}
        found = {text: self._score(reply) for text, reply in stored.items() if reply is not None}
        if missing := [text for text in stored if text not in found]:
            with _client(timeout) as client:
                found |= zip(missing, self._ask_all(client, missing, parallel), strict=True)
        return [found[text] for text in texts]

    def _score(self, reply: _Reply) -> Score:
        return reply if isinstance(reply, str) else self._reader.score(reply)

    def _file(self, text: str) -> Path:
        key = _digest(address_digest(), self._name, _REQUEST, text)
        return kit.Cache().find("replies", f"{key[:2]}/{key}.json")

    def _ask_all(self, client: Any, texts: list[str], parallel: int) -> list[Score]:
        """After an error or Ctrl-C no call is begun, and those under way are still stored."""
        stopped = Event()

        def ask(text: str) -> Score:
            if stopped.is_set():
                return ""
            try:
                return self._score(self._reply(client, text))
            except BaseException:
                stopped.set()
                raise

        first = ask(texts[0])  # alone, so that a server which cannot judge costs one call
        with ThreadPoolExecutor(parallel) as pool:
            try:
                return [first, *pool.map(ask, texts[1:])]
            finally:
                stopped.set()

    def _reply(self, client: Any, text: str) -> _Reply:
        file = self._file(text)
        lock, unfinished = file.with_suffix(".lock"), file.with_suffix(".unfinished")
        file.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(lock):  # another worker may be asking about the same text
            if (reply := _stored(file)) is None:
                reply = self._call(client, text)
                unfinished.write_text(json.dumps(reply))
                unfinished.replace(file)
        with suppress(OSError):
            lock.unlink()
        return reply

    def _call(self, client: Any, text: str) -> _Reply:
        import openai

        messages = [{"role": "user", "content": text}]
        try:
            create = client.chat.completions.with_raw_response.create
            reply = _read(json.loads(create(model=self._name, messages=messages, **_REQUEST).text))
        except openai.APIStatusError as error:
            if error.status_code == 400 and str(error.code) in _BY_CODE:
                return _BY_CODE[str(error.code)]
            problem = _problem(error.status_code, error.message)
        except openai.APITimeoutError:
            problem = f"did not answer in time, in {_RETRIES + 1} tries. Raise `timeout`."
        except openai.APIConnectionError:
            problem = "cannot be reached. Check OPENAI_BASE_URL and OPENAI_API_KEY."
        except (ValueError, TypeError, LookupError, AttributeError):
            problem = "gave no chat completion. Check OPENAI_BASE_URL and OPENAI_API_KEY."
        else:
            if reply is not None:
                return reply
            problem = (
                "gives no log-probabilities, which a score is computed from. Use a model and a "
                "server that support `top_logprobs`, or a local `model`."
            )
        # Raised out here, since the client's own error may quote the key.
        raise pk.InputError(
            f'judge: the server of "{self._name}" {problem} The replies so far are stored.'
        )


def _client(timeout: float) -> Any:
    import openai

    if not os.environ.get("OPENAI_API_KEY"):
        raise pk.InputError(
            "judge: set OPENAI_API_KEY in the environment. For a server that asks for no key, any "
            "text will do."
        )
    return openai.OpenAI(timeout=timeout, max_retries=_RETRIES)


def _read(completion: Mapping[str, Any]) -> _Reply | None:
    """None if it has a text and no log-probabilities."""
    if not completion["choices"]:
        return _EMPTY
    choice = completion["choices"][0]
    if choice["message"].get("refusal") or choice.get("finish_reason") == "content_filter":
        return _REFUSED
    if not (choice["message"].get("content") or "").strip():
        return _EMPTY
    steps = (choice.get("logprobs") or {}).get("content")
    if not steps or not steps[0].get("top_logprobs"):
        return None
    return [
        {
            "token": str(step["token"]),
            "logprob": float(step["logprob"]),
            "top": [[str(o["token"]), float(o["logprob"])] for o in step["top_logprobs"] or ()],
        }
        for step in steps
    ]


def _problem(status: int, said: str) -> str:
    if status in (401, 403):  # such a message quotes a part of the key
        return f"does not accept the key (status {status}). Check OPENAI_API_KEY."
    said = re.sub(r"[^\s'\"]+", lambda word: "<private>" if _is_secret(word[0]) else word[0], said)
    advice = " Lower `parallel`, or run again later." if status == 429 else ""
    return f"answered with status {status}: {said!r:.300}.{advice}"


def _is_secret(word: str) -> bool:
    """Whether it holds the key or the address, or a part of one."""
    for name in ("OPENAI_API_KEY", "OPENAI_BASE_URL"):
        secret = os.environ.get(name, "")
        starts = range(max(1, len(secret) - _SHORTEST_SECRET + 1))
        if secret and any(secret[n : n + _SHORTEST_SECRET] in word for n in starts):
            return True
    return False


def _stored(file: Path) -> _Reply | None:
    try:
        reply: _Reply = json.loads(file.read_text())
    except (FileNotFoundError, ValueError):  # a power cut may leave half a file
        return None
    return reply


def _digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts).encode()).hexdigest()[:32]
