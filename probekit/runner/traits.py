"""What a plugin may ask about the kind of model that it is given."""

from collections.abc import Mapping, Sequence

from torch import nn

from probekit.runner.runner import Runner


class Traits:
    """`model.traits`. Each is known before the weights are loaded, so `check` may ask for it."""

    def __init__(self, runner: Runner) -> None:
        self._adapter, self._encoder = runner.adapter, runner.encoder

    @property
    def causal(self) -> bool:
        """It predicts next tokens, so it can generate."""
        return self._adapter.causal

    @property
    def encoder_decoder(self) -> bool:
        """An encoder reads the input, and the logits are those of a decoder."""
        return self._adapter.decoder_start is not None

    @property
    def classes(self) -> Mapping[str, int] | None:
        """A classifier's labels, with the index of each one's logit."""
        return self._adapter.classes()

    @property
    def chat(self) -> bool:
        """It reads a text as a user's turn, through its chat template."""
        return bool(self._encoder.chat)

    @property
    def context_length(self) -> int | None:
        """The most tokens that it can read, if there is a known limit."""
        return self._adapter.context_length

    @property
    def vocabulary(self) -> int | None:
        """How many token ids it can read."""
        return self._adapter.vocabulary

    @property
    def pad_token(self) -> int | None:
        """The token by which the model itself tells padding."""
        return self._adapter.pad_token

    @property
    def logit_caps(self) -> Sequence[float]:
        """Soft caps that may stand between the unembedding and the logits."""
        return self._adapter.logit_caps()

    @property
    def weightless(self) -> bool:
        """It was made without its weights, as for `check`, and cannot be run."""
        return self._adapter.weightless

    @property
    def root(self) -> nn.Module:
        """The module from which the paths of sites start, inside any wrapper of PEFT or torch."""
        return self._adapter.root

    @property
    def unembedding(self) -> nn.Linear | None:
        """The layer that turns the last state into logits, if it is known."""
        return self._adapter.head()

    @property
    def takes_keys_and_values(self) -> bool:
        """Its prompts can follow a key/value cache of transformers, as a `Prefix` may hold."""
        return self._adapter.takes_keys_and_values

    def embedding(self) -> nn.Module:
        """The module that turns token ids `[batch, position]` into vectors like a `Prefix`'s soft
        tokens. It needs the weights, and is an error that says why if the model takes no such tokens."""
        return self._adapter.embedding()

    def last_state(self) -> str | None:
        """The site of the last hidden state: what the unembedding reads, where there is one, and
        never a head's scores. None if it is not found, as may be for lack of weights."""
        return self._adapter.last_state

    def site_names(self) -> Sequence[str]:
        """The names that it has beyond the paths of its modules, such as `blocks.0.hook_mlp_out`."""
        return self._adapter.anatomy.site_names()
