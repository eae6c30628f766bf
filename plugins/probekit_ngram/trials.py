"""Passes of a model on made-up tokens, which show how it reads its tables."""

import inspect
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, get_args

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import probekit as pk
from probekit import kit

Way = Literal["batch first", "time first", "flat"]
"""How a model takes ids, beyond what the wrapper knows of that. Flat ids are one sequence."""
WAYS: tuple[Way, ...] = get_args(Way)
Embedding = nn.Embedding | nn.EmbeddingBag
LENGTH = 13
"""Of a trial's sequences. It is a prime, so that a count of look-ups has few ways to factor."""


@dataclass(frozen=True)
class Calling:
    """How a trial calls the model."""

    way: Way = "batch first"
    decoder: bool = False
    """The ids go to a decoder that follows an encoder."""
    length: int = LENGTH
    fill: Literal["nothing", "none", "ones"] = "nothing"
    """What the other required parameters of `forward` get."""

    @property
    def rows(self) -> int:
        return 1 if self.way == "flat" else 3


@dataclass
class Pass:
    values: list[Tensor]
    """The site's tensor at each read."""
    looked_up: dict[Any, list[Tensor]]
    """The ids of each read of each `nn.Embedding`."""
    takes_ids: bool = False
    """The site's module was given whole numbers, and no vectors."""
    width: int | None = None
    """Of the tokens that an edit at the site is told of."""
    fed: torch.Size | None = None
    """The shape of the ids as the model got them from the wrapper."""
    output: Tensor | None = None
    failure: Exception | None = None


class _Enough(Exception):
    """The site has been read as often as was wanted."""


class Trial:
    def __init__(self, model: pk.Model, site: str, calling: Calling) -> None:
        self.model, self.site, self.calling = model, site, calling
        self.module = model.find_sites(site)[0].module
        self._pass = Pass([], {})
        self._wanted: int | None = None

    def draw(self, tokens: Tensor, salt: int = 0, rows: int | None = None) -> Tensor:
        """`[rows, length]` random members of `tokens`."""
        shape = rows or self.calling.rows, self.calling.length
        generator = torch.Generator().manual_seed(salt)
        return tokens[torch.randint(len(tokens), shape, generator=generator)]

    def settle(self, tokens: Tensor, lengths: Sequence[int] = ()) -> Pass:
        """Find a way to call the model. If every pass fails, keep the one that got furthest."""
        limit = self.model.traits.context_length
        fills: list[Any] = ["nothing", "none", "ones"] if _required(self.model) else ["nothing"]
        attempts = []
        for length in dict.fromkeys(min(n, limit or n) for n in (*lengths, LENGTH, 7, 4)):
            for fill in fills:
                self.calling = replace(self.calling, length=length, fill=fill)
                attempt = self.run(self.draw(tokens))
                if attempt.failure is None:
                    return attempt
                attempts.append((attempt, self.calling))
        best, self.calling = max(attempts, key=lambda pair: len(pair[0].values))
        return best

    def require_read(self, first: Pass) -> None:
        if first.values:
            return
        if first.failure is not None:
            cause = f"{type(first.failure).__name__}: {first.failure}"
            raise pk.InputError(f"the model failed on a few made-up tokens ({cause:.200})")
        tied = set(self.module.parameters())
        called = [f'"{path_of(self.model, t)}"' for t in first.looked_up if t.weight in tied]
        hint = "`probekit sites MODEL` lists the sites that fire."
        if called:
            hint = f"Its weights are read through {' and '.join(called)}."
        name = self.site.removesuffix(":input")
        raise NeverRead(f'never fired at "{name}": the model did not call that module. {hint}')

    def run(self, ids: Tensor, reads: int | None = None, **keywords: Any) -> Pass:
        """`ids` are `[sequence, position]`. The pass ends after so many `reads` of the site."""
        self._pass, self._wanted = Pass([], defaultdict(list)), reads
        try:
            self._pass.output = _first_tensor(self._call(ids.to(self.model.device), keywords))
        except _Enough:
            pass
        except Exception as error:  # a model may raise anything at tokens that it was not made for
            self._pass.failure = error
        return self._pass

    def _call(self, ids: Tensor, keywords: Mapping[str, Any]) -> Any:
        model, calling = self.model, self.calling
        ids = {"batch first": ids, "time first": ids.T.contiguous(), "flat": ids[0]}[calling.way]
        named: dict[str, Any] = {}
        if model.traits.encoder_decoder:
            other = ids.new_zeros(len(ids), 2)
            ids, named["decoder_input_ids"] = (other, ids) if calling.decoder else (ids, other)
        if calling.fill != "nothing":
            value = None if calling.fill == "none" else torch.ones_like(ids)
            named = dict.fromkeys(_required(model), value) | named
        if model.traits.encoder_decoder or calling.way == "flat":
            return model(ids, **{**named, **keywords})
        return model(kit.TokenRows(F.pad(ids, (0, 1))), **{**named, **keywords})

    def watch(self, hooks: pk.Hooks) -> None:
        hooks.observe(self.site, self._see)
        hooks.change(partial(_before, self.module, self._enter))
        hooks.change(partial(_before, self.model.traits.root, self._feed))
        for table in embeddings(self.model.traits.root):
            hooks.change(partial(_before, table, self._look_up))

    def _see(self, x: Tensor, context: pk.Context) -> None:
        self._pass.values.append(x.detach().to("cpu", copy=True))
        if self.model.traits.encoder_decoder:
            self._pass.width = context.history[1].shape[1]
        if len(self._pass.values) == self._wanted:
            raise _Enough

    def _feed(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        if (ids := _first_tensor((args, kwargs))) is not None:
            self._pass.fed = ids.shape

    def _enter(self, _: nn.Module, args: Any, kwargs: Any) -> None:
        given = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
        self._pass.takes_ids = bool(given) and not any(x.is_floating_point() for x in given)

    def _look_up(self, table: Any, args: Any, kwargs: Any) -> None:
        ids = _first_tensor((args, kwargs))
        if ids is None or ids.is_floating_point():
            return
        self._pass.looked_up[table].append(ids.to("cpu", copy=True))
        plain = type(table) in get_args(Embedding)
        if plain and (ids >= table.num_embeddings).any():  # on a GPU it would end the process
            raise IndexError(f"a table of {table.num_embeddings} rows has no row {int(ids.max())}")


class NeverRead(Exception):
    """The model ran, and did not call the site's module. The message lacks its subject."""


@contextmanager
def trying(model: pk.Model, site: str, calling: Calling, scramble: bool = True) -> Iterator[Trial]:
    """Without interventions, and leaving no trace. With `scramble`, tables and weights that are
    still zero hold random values, so that whatever is looked up shows."""
    trial = Trial(model, site, calling)
    with ExitStack() as stack:
        # An added module runs only under its intervention, and `trial` needs an nn.Embedding.
        if trial.module in set(model.added.modules()) or not embeddings(model.traits.root):
            stack.enter_context(model.unedited())
            stack.enter_context(model.evaluating())
        else:
            stack.enter_context(model.trial())
        stack.enter_context(torch.autocast(model.device.type, enabled=False))
        hooks = stack.enter_context(model.attaching("A trial"))
        trial.watch(hooks)
        if scramble:
            _scramble(hooks, trial.module)
        yield trial


def _scramble(hooks: pk.Hooks, module: nn.Module) -> None:
    tables = embeddings(hooks.model.traits.root)
    chosen = {weight for part in (module, *tables) for weight in part.parameters(recurse=False)}
    for salt, weight in enumerate(hooks.model.parameters()):
        if weight.is_meta or not weight.is_floating_point() or type(weight) is not nn.Parameter:
            continue
        if weight in chosen or not weight.flatten()[:64].any():
            hooks.set(weight, "data", noise_like(weight, salt))
    for table in tables:
        hooks.set(table, "max_norm", None)  # it writes into the rows


def noise_like(weight: Tensor, salt: int) -> Tensor:
    """Its rows are overlapping windows of one vector, so a vast table takes little memory."""
    generator = torch.Generator().manual_seed(salt)
    values = 0.1 * torch.randn(sum(weight.shape) + 1, generator=generator)
    return values.to(weight).as_strided(weight.shape, [1] * weight.ndim)


def differs(one: Tensor, other: Tensor) -> Tensor:
    """Beyond rounding, which may depend on the other tokens, as in a mixture of experts."""
    if not one.is_floating_point():
        return one != other
    scale = float(one.nan_to_num(0, 0, 0).abs().max())
    tolerance = max(1e-5, 4 * torch.finfo(one.dtype).eps) * scale
    return (one.float() - other.float()).abs() > tolerance


def with_others(ids: Tensor, tokens: Tensor, where: Any) -> Tensor:
    """A copy in which `ids[where]` are other members of `tokens`, which are in order."""
    generator = torch.Generator().manual_seed(0)
    steps = torch.randint(1, max(2, len(tokens)), ids.shape, generator=generator)
    changed = ids.clone()
    changed[where] = tokens[(torch.searchsorted(tokens, ids) + steps) % len(tokens)][where]
    return changed


def embeddings(root: nn.Module) -> list[Embedding]:
    return [module for module in root.modules() if isinstance(module, Embedding)]


def path_of(model: pk.Model, module: nn.Module) -> str:
    named = (*model.traits.root.named_modules(), *model.added.named_modules(prefix="added"))
    return next(path for path, part in named if part is module)


def _required(model: pk.Model) -> list[str]:
    """The parameters of `forward`, after the ids, that have no default."""
    parameters = list(inspect.signature(model.traits.root.forward).parameters.values())[1:]
    named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return [p.name for p in named if p.default is p.empty]


def _before(module: nn.Module, hook: Callable[..., None]) -> Callable[[], None]:
    return module.register_forward_pre_hook(hook, with_kwargs=True).remove


def _first_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Mapping):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return next((x for x in map(_first_tensor, value) if x is not None), None)
    return value if isinstance(value, Tensor) else None
