"""A causal model with a learnt prompt or prefix, whose tokens only PEFT's own `forward` follows."""

from collections.abc import Sequence
from typing import Any

from probekit.adapters.adapter import Adapter
from probekit.adapters.discovery.survey import Declared
from probekit.adapters.huggingface.hf_adapter import HuggingFaceAdapter


class PromptedAdapter(Adapter):
    """It is called as a plain module, within the limits of the model under it."""

    def __init__(self, root: Any, declared: Declared | None = None) -> None:
        super().__init__(root, declared)
        self._base = HuggingFaceAdapter(root.get_base_model())
        self._added = int(root.active_peft_config.num_virtual_tokens)

    @property
    def context_length(self) -> int | None:
        whole = self._base.context_length
        return None if whole is None else whole - self._added

    @property
    def vocabulary(self) -> int | None:
        return self._base.vocabulary

    @property
    def stop_tokens(self) -> Sequence[int]:
        return self._base.stop_tokens
