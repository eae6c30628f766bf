"""The decoder's side of a model with an encoder: what it starts from, and how it spells a text.

The decoder's **opening** is its start token and the tokens that are forced after it, such as a
translator's target language. It is the decoder's prompt, both in scoring and in generating.
"""

from typing import Any, NamedTuple

from probekit.adapters import generation
from probekit.adapters.adapter import Adapter
from probekit.data.codec import Codec
from probekit.ground.errors import InputError
from probekit.internals import spoken_languages


class Target(NamedTuple):
    """A text as the decoder's labels, with the special tokens around it apart."""

    lead: list[int]
    body: list[int]
    tail: list[int]


def target_of(tokenizer: Any, text: str) -> Target:
    codec = Codec.of(tokenizer)
    if hasattr(tokenizer, "tgt_lang"):  # the language belongs to the opening
        return Target([], codec.encode([text], special=False)[0], [tokenizer.eos_token_id])
    if callable(tokenizer):  # Marian has a segmenter for each side
        body, whole = (
            tokenizer(text_target=text, add_special_tokens=special, verbose=False)["input_ids"]
            for special in (False, True)
        )
    else:
        body, whole = (codec.encode([text], special)[0] for special in (False, True))
    start = next((n for n in range(len(whole)) if whole[n : n + len(body)] == body), 0)
    return Target(whole[:start], body, whole[start + len(body) :])


def opening(adapter: Adapter, tokenizer: Any) -> list[int]:
    """As far as it is stated. Empty for a model without a decoder."""
    if (start := adapter.decoder_start) is None:
        return []
    config = adapter.generation_config
    if hasattr(tokenizer, "set_prefix_tokens") or hasattr(config, "no_timestamps_token_id"):
        return _for_speech(start, config, tokenizer)
    forced = generation.listed(config, "forced_bos_token_id") or _forced(config)
    if not forced and getattr(tokenizer, "tgt_lang", None):
        first = _language_labels(tokenizer)[0]
        forced = [] if first == tokenizer.eos_token_id else [first]  # mBART starts with it instead
    return [start, *(token for token in forced if token is not None)]


def checked_opening(adapter: Adapter, tokenizer: Any) -> list[int]:
    """For whatever reads the decoder's predictions, which mean nothing in an unstated language."""
    tokens, config = opening(adapter, tokenizer), adapter.generation_config
    if not tokens or adapter.weightless:  # an outline has not read the generation config
        return tokens
    generation.require_understood(config)
    if len(_forced(config)) < len(getattr(config, "forced_decoder_ids", None) or ()):
        raise generation.refusal("forced_decoder_ids", "forces a token after one that is free")
    if len(generation.listed(config, "forced_bos_token_id")) > 1:
        raise generation.refusal("forced_bos_token_id", "holds several tokens")
    languages = getattr(config, "lang_to_id", None)
    if languages and not set(tokens) & set(languages.values()):
        raise InputError(
            "This model knows several languages, and probekit does not detect which is spoken. Give "
            'the model `language: en`, or in Python set `generation_config.language = "en"`.'
        )
    if not hasattr(tokenizer, "tgt_lang"):
        return tokens
    plain = {tokenizer.bos_token_id, tokenizer.eos_token_id, tokenizer.pad_token_id}
    stated = set(tokens) - plain
    if tokenizer.tgt_lang and not set(_language_labels(tokenizer)) - plain <= stated:
        raise InputError(
            f"The tokenizer's `tgt_lang` is \"{tokenizer.tgt_lang}\", but the model's decoder starts "
            f"with {tokenizer.convert_ids_to_tokens(tokens)}. Make the generation config's "
            "`forced_bos_token_id` (in mBART, its `decoder_start_token_id`) that language's token."
        )
    if not stated:
        raise InputError(
            "This translator has no target language. Set the tokenizer's `tgt_lang`, or "
            "`forced_bos_token_id` in the model's generation config."
        )
    return tokens


def _language_labels(tokenizer: Any) -> list[int]:
    """The target language's token and the EOS, in the tokenizer's order."""
    return list(tokenizer(text_target="")["input_ids"])


def _forced(config: Any) -> list[int | None]:
    """The tokens of `forced_decoder_ids` that follow the start without a gap. None is a language
    that Whisper would detect."""
    pairs = getattr(config, "forced_decoder_ids", None) or ()
    return [token for due, (place, token) in enumerate(pairs, 1) if place == due]


def _for_speech(start: int, config: Any, tokenizer: Any) -> list[int]:
    """Whisper's language, task and "no timestamps". The tokenizer's language, which a recipe sets,
    comes before the config's."""
    languages, tasks = (getattr(config, name, None) or {} for name in ("lang_to_id", "task_to_id"))
    if not hasattr(config, "no_timestamps_token_id"):
        return list(tokenizer.prefix_tokens)
    forced = [token for token in _forced(config) if token is not None]
    language = getattr(tokenizer, "language", None) or getattr(config, "language", None)
    if language and languages:
        name = str(language).lower().strip("<|>")
        if (spoken := languages.get(f"<|{spoken_languages().get(name, name)}|>")) is None:
            hint = "Give one, such as `en`."
            raise InputError(f"The model knows no language {language!r:.60}. {hint}")
        forced = [spoken, *(token for token in forced if token in tasks.values())]
    ours, theirs = getattr(tokenizer, "task", None), getattr(config, "task", None)
    if ours and theirs and ours != theirs:
        raise InputError(
            f'The tokenizer\'s task is "{ours}", and `task` in the generation config is "{theirs}". '
            "Make them equal. A recipe's `language` asks for a transcript."
        )
    if task := ours or theirs:
        forced = [token for token in forced if token not in tasks.values()]
    elif language and not set(forced) & set(tasks.values()):
        task = "transcribe"
    plain = config.no_timestamps_token_id
    forced = [token for token in forced if token != plain]
    if task in tasks:
        forced.append(tasks[task])
    if not getattr(tokenizer, "predict_timestamps", False):
        forced.append(plain)
    return [start, *forced]
