"""A saved PEFT adapter, and what it says of the model under it: its class and its added tokens."""

import json
import re
import warnings
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from torch import nn

from probekit.ground.errors import InputError
from probekit.internals import SPARE_WEIGHTS_WARNING, UNKNOWN_SETTINGS_WARNING, misfit_warning
from probekit.loading.peft_settings import check_saved

_HEADS = {
    "SEQ_CLS": "MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING",
    "TOKEN_CLS": "MODEL_FOR_TOKEN_CLASSIFICATION_MAPPING",
    "QUESTION_ANS": "MODEL_FOR_QUESTION_ANSWERING_MAPPING",
    "FEATURE_EXTRACTION": "MODEL_MAPPING",
    "CAUSAL_LM": "MODEL_FOR_CAUSAL_LM_MAPPING",
    "SEQ_2_SEQ_LM": "MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING",
}


@dataclass(frozen=True)
class SavedAdapter:
    name: str
    commit: str | None
    """None for a folder."""

    def find(self, file: str) -> Path | None:
        if self.commit is None:
            return Path(self.name, file) if Path(self.name, file).is_file() else None
        from huggingface_hub import hf_hub_download
        from huggingface_hub.errors import EntryNotFoundError

        try:
            return Path(hf_hub_download(self.name, file, revision=self.commit))
        except EntryNotFoundError:
            return None

    @cached_property
    def settings(self) -> dict[str, Any]:
        """As they were saved. Reading them needs no PEFT."""
        if (path := self.find("adapter_config.json")) is None:
            raise InputError(f'"{self.name}" is no PEFT adapter: it has no adapter_config.json.')
        return dict(json.loads(path.read_bytes()))

    @cached_property
    def config(self) -> Any:
        import peft

        if (method := self.settings.get("peft_type")) not in peft.PEFT_TYPE_TO_CONFIG_MAPPING:
            raise InputError(
                f'The adapter "{self.name}" has the `peft_type` {method}, which the installed PEFT '
                "does not know. Upgrade PEFT."
            )
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", UNKNOWN_SETTINGS_WARNING)  # judged below
            config = peft.PeftConfig.from_pretrained(self.name, revision=self.commit)
        check_saved(config, self.settings, self.name)
        config.inference_mode = False
        return config

    def base_class(self, saved_as: Any, config: Any) -> Any:
        """The class that it was trained on. `saved_as` is the one that the base was saved from."""
        import transformers

        task = getattr(self.config.task_type, "value", self.config.task_type)
        if task is None:
            name = (self.config.auto_mapping or {}).get("base_model_class", saved_as.__name__)
            if not hasattr(transformers, name):
                raise InputError(
                    f'The `auto_mapping` of the adapter "{self.name}" names the class {name}, which '
                    "transformers does not have. Load the model yourself, and use `pk.wrap`."
                )
            return getattr(transformers, name)
        if task in ("CAUSAL_LM", "SEQ_2_SEQ_LM") and saved_as.can_generate():
            return saved_as
        if task not in _HEADS or type(config) not in getattr(transformers, _HEADS[task]):
            raise InputError(
                f'The adapter "{self.name}" has the `task_type` {task}, and a {config.model_type} '
                "model has no head for that."
            )
        return getattr(transformers, _HEADS[task])[type(config)]

    def applied(self, base: Any) -> nn.Module:
        """Only the adapter's own weights can then be trained."""
        import peft

        with warnings.catch_warnings():
            # PEFT saves some embeddings twice, and then finds the second copy unexpected.
            warnings.filterwarnings("ignore", SPARE_WEIGHTS_WARNING)
            warnings.filterwarnings("error", misfit_warning(self.config.peft_type))
            warnings.filterwarnings("ignore", UNKNOWN_SETTINGS_WARNING)
            try:
                self._resize(base)
                trainable = not self.config.is_prompt_learning  # PEFT refuses it for these
                adapted = peft.PeftModel.from_pretrained(
                    base, self.name, is_trainable=trainable, revision=self.commit
                )
            except (RuntimeError, IndexError, UserWarning) as error:
                raise InputError(
                    f'The adapter "{self.name}" does not fit "{base.name_or_path}": {error!s:.300}'
                ) from error
        return adapted.eval()

    def _resize(self, base: Any) -> None:
        """An adapter that was trained with added tokens holds the whole of both embeddings."""
        import peft

        if base.main_input_name != "input_ids":
            return
        table, head = base.get_input_embeddings(), base.get_output_embeddings()
        if not isinstance(table, nn.Embedding):
            return
        weights = peft.load_peft_weights(self.name, device="cpu", revision=self.commit)

        def saved_rows(layer: nn.Module) -> int | None:
            modules = base.named_modules(remove_duplicate=False)
            paths = "|".join(path for path, module in modules if module is layer)
            key = rf"base_model\.model\.({paths})(\.token_adapter)?(\.base_layer)?\.weight"
            return next((len(weights[name]) for name in weights if re.fullmatch(key, name)), None)

        rows = saved_rows(table)
        if rows is None or rows == table.num_embeddings:
            return
        if head is not None and saved_rows(head) != rows:
            raise InputError(
                f'The adapter "{self.name}" has embeddings for {rows} tokens and no output weights '
                "for them, so those would be random. Save it with `save_embedding_layers=True`."
            )
        base.resize_token_embeddings(rows, mean_resizing=False)
