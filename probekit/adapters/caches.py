"""What may be done to a model's cache between two steps of decoding. Each answer comes from a trial
that compares with passes over whole sequences, and is found when it is first needed."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from probekit.adapters.adapter import Adapter, trial_ids
from probekit.adapters.discovery.trial import Trial, isolated
from probekit.adapters.placement import device_of
from probekit.tokens.feed import Feed, continuing, pad
from probekit.tokens.mirrors import on_device

_LENGTH = 8


def take_cached(cache: dict[str, Any], rows: Tensor) -> None:
    """Leave these rows in the `cache` of a decoding, in this order. A row may be named twice."""
    if "past_key_values" in cache:
        cache["past_key_values"].reorder_cache(rows)
    if "encoder_outputs" in cache:
        cache["encoder_outputs"] = tuple(
            x[on_device(rows, x.device)] for x in cache["encoder_outputs"]
        )


class Caching:
    def __init__(self, adapter: Adapter) -> None:
        self._adapter = adapter
        self._far: dict[int, bool] = {}

    @cached_property
    def takes_rows(self) -> bool:
        """Whether `take_cached` works. It does where nothing is cached."""
        if "cache" in self._adapter.arguments:  # the module alone knows what it keeps there
            return False
        if "past_key_values" not in self._adapter.arguments:
            return True
        with isolated(self._adapter) as trial, suppress(Exception):  # a model may raise anything
            return self._rows_are_taken(trial)
        return False

    @cached_property
    def windows(self) -> Sequence[int | None] | None:
        """Those of its layers, if it works with `KeyValues`: a prompt can be read in parts, and
        sequences that were read apart can go on in one batch."""
        adapter = self._adapter
        if "past_key_values" not in adapter.arguments or adapter.decoder_start is not None:
            return None
        if not adapter.pads_left or not adapter.pads(0):
            return None
        with isolated(adapter) as trial, suppress(Exception):
            return self._verified_windows(trial)
        return None

    def ignores_slots(self, width: int, may_try: bool = True) -> bool:
        """Whether padding on the left, which a short trial has allowed, is still harmless in a batch
        of `width` slots. A model may take a slot for a position only far into a sequence."""
        limits = self._adapter.length_limits
        if width > limits.slots:
            return False
        if limits.complete or not may_try or self.windows is None:
            return True
        far = max(2 * _LENGTH, 1 << (width - 1).bit_length())  # so that few trials serve all widths
        last = min(self._adapter.context_length or limits.slots, limits.slots)
        far = int(min(far, last - _LENGTH // 2))
        if far not in self._far:
            self._far[far] = False
            with isolated(self._adapter) as trial, suppress(Exception):
                self._far[far] = self._reads_far_on(trial, self.windows, far)
        return self._far[far]

    def _reads_far_on(self, trial: Trial, windows: Sequence[int | None], far: int) -> bool:
        """A short row goes on from slot `far`. Its padding is only cached, so this costs little."""
        from probekit.adapters.huggingface.key_values import KeyValues, Past

        device, row, half = device_of(self._adapter.root), self._rows()[0], _LENGTH // 2
        expected = self._logits(trial, Feed(pad([row], 0, False, device)), None)
        start = KeyValues(windows)
        self._logits(trial, Feed(pad([row[:half]], 0, False, device)), dict(start.arguments))
        cache = KeyValues(windows, [Past(start, 0, half)], half, width=far)
        beside_a_long_one = pad([row, [0] * (far + half)], 0, True, device)
        tokens = replace(beside_a_long_one.rows(slice(1)), past=far)
        found = self._logits(trial, Feed(tokens), dict(cache.arguments))
        return trial.close(found, expected[:, half:])

    def _rows(self, salt: int = 0) -> list[list[int]]:
        rows: list[list[int]] = trial_ids(self._adapter.vocabulary or 5, _LENGTH, salt).tolist()
        return rows

    def _logits(self, trial: Trial, feed: Feed, cache: dict[str, Any] | None) -> Tensor:
        output = trial.call(arguments=self._adapter.call(feed, {}, cache))
        if cache is not None:
            self._adapter.keep(output, cache)
        return self._adapter.logits(output).clamp(min=-1e4)  # some tokens may be ruled out

    def _rows_are_taken(self, trial: Trial) -> bool:
        device, cache = device_of(self._adapter.root), dict[str, Any]()
        whole = Feed(pad(self._rows(), 0, False, device))
        if self._adapter.decoder_start is not None:
            whole.source = pad(self._rows(1), 0, False, device)
        start = pad([row[:-1] for row in self._rows()], 0, False, device)
        self._logits(trial, replace(whole, main=start), cache)
        if not cache:
            return True
        rows = torch.tensor([1, 1, 0])
        take_cached(cache, rows)
        whole = whole.take(rows)
        assert whole.main is not None
        step = replace(whole, main=replace(whole.main, past=_LENGTH - 1))
        expected = self._logits(trial, whole, None)
        return trial.close(self._logits(trial, step, cache)[:, -1], expected[:, -1])

    def _verified_windows(self, trial: Trial) -> Sequence[int | None] | None:
        from probekit.adapters.huggingface.key_values import KeyValues, Past, windows_of

        device, rows, made = device_of(self._adapter.root), self._rows(), dict[str, Any]()
        expected = self._logits(trial, Feed(pad(rows, 0, False, device)), made)
        if (windows := windows_of(made.get("past_key_values"))) is None:
            return None

        def reads(cache: KeyValues, *parts: tuple[int, int, int]) -> bool:
            """Each part has a row's number, and the tokens from and up to which it is read."""
            sequences = [rows[row][:stop] for row, _, stop in parts]
            starts = [start for _, start, _ in parts]
            tokens = continuing(sequences, starts, [_LENGTH] * len(parts), 0, device)
            found = self._logits(trial, Feed(tokens), dict(cache.arguments))
            return all(
                trial.close(logits[: stop - start], expected[row, start:stop])
                for logits, (row, start, stop) in zip(found, parts, strict=True)
            )

        first = KeyValues(windows)
        if not reads(first, (0, 0, 4), (1, 0, 2)):
            return None
        second = KeyValues(windows, [Past(first, 1, 2, after=2), Past(first, 0, 4)], room=3)
        if not reads(second, (1, 2, 4), (0, 4, 7)):
            return None
        third = KeyValues(windows, [Past(second, 1, 7), Past(second, 0, 4, after=1)])
        third.keep([1], 4)
        return windows if reads(third, (1, 4, 5)) else None
