"""Language models with a value head."""

import os
from contextlib import ExitStack
from pathlib import Path
from typing import Any, ClassVar, Self

from peft import PeftModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, PreTrainedModel

from ..distributed import ranks
from ..distributed.parameters import is_partitioned
from ..errors import UsageError, check_choice
from . import hub, model_files

_HEAD_OPTIONS = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")


class ValueHead(nn.Module):
    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.summary = nn.Linear(width, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.summary.weight
        return self.summary(self.dropout(hidden_states).to(weight.device, weight.dtype))


class ModelWithValueHead(nn.Module):
    """`pretrained_model`, and a `v_head` that reads its last hidden states."""

    _loader: ClassVar[Any]
    is_encoder_decoder: ClassVar[bool]

    def __init__(
        self,
        pretrained_model: Any,
        *,
        summary_dropout_prob: float | None = None,
        v_head_init_strategy: str | None = None,
        v_head_initializer_range: float = 0.2,
    ) -> None:
        super().__init__()
        self._check(pretrained_model)
        self.pretrained_model = pretrained_model
        self.config = pretrained_model.config
        decoder = self.config.get_text_config(decoder=True)
        if summary_dropout_prob is None:
            summary_dropout_prob = getattr(self.config, "summary_dropout_prob", 0.1) or 0.0
        self.v_head = ValueHead(getattr(decoder, "word_embed_proj_dim", decoder.hidden_size), summary_dropout_prob)
        if v_head_init_strategy is not None:
            check_choice("v_head_init_strategy", v_head_init_strategy, "normal")
            nn.init.normal_(self.v_head.summary.weight, std=v_head_initializer_range)
            nn.init.zeros_(self.v_head.summary.bias)
        self.v_head.to(next(pretrained_model.get_output_embeddings().parameters()).device)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *model_args: Any, **kwargs: Any) -> Self:
        """Load a name or a folder, with its value head if it has one, or wrap a model.

        Takes the constructor's options, `peft_config`, `load_in_8bit`, `load_in_4bit`, and those of transformers.
        """
        source = pretrained_model_name_or_path
        if (token := kwargs.pop("use_auth_token", None)) is not None:  # its name in 2024
            kwargs["token"] = token
        head_options = {name: kwargs.pop(name) for name in _HEAD_OPTIONS if name in kwargs}
        model = cls(model_files.load_backbone(cls._loader, source, model_args, kwargs), **head_options)
        if isinstance(source, str | os.PathLike):
            model_files.load_head(model.v_head, os.fspath(source), kwargs)
        return model

    @property
    def is_peft_model(self) -> bool:
        return isinstance(self.pretrained_model, PeftModel)

    def forward(
        self,
        input_ids: Tensor | None = None,
        past_key_values: Any = None,
        attention_mask: Tensor | None = None,
        return_past_key_values: bool = False,
        *,
        _slots: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """fp32 logits, the language-modelling loss or None, the values [rows, tokens], and the cache on request.

        `_slots` holds indices into the flattened tokens. Logits and values are then computed only there.
        """
        if past_key_values is not None:
            kwargs["cache"] = past_key_values
        kwargs |= {"output_hidden_states": True, "return_dict": True}
        with ExitStack() as hooks:
            if _slots is not None and self._has_plain_head():
                head = self.pretrained_model.get_output_embeddings()
                hooks.enter_context(head.register_forward_pre_hook(lambda _, args: _pick(args[0], _slots)[None]))
            output = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        logits, states = (
            output.logits,
            output.decoder_hidden_states if self.is_encoder_decoder else output.hidden_states,
        )
        if not states or states[-1].ndim != 3:
            raise UsageError(f"{type(backbone(self)).__name__} returns no hidden state per token for the value head.")
        hidden = states[-1]
        if _slots is not None:
            logits, hidden = logits[0] if self._has_plain_head() else _pick(logits, _slots), _pick(hidden, _slots)
        result = logits.float(), output.loss, self.v_head(hidden).squeeze(-1)
        return (*result, model_files.cache_of(output)) if return_past_key_values else result

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if is_partitioned(self):  # a rank that has finished must go on taking part in the others' passes
            kwargs.setdefault("synced_gpus", ranks.count() > 1)
        return self.pretrained_model.generate(*args, **kwargs)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: dict[str, Any] | None = None) -> None:
        self.pretrained_model.activation_checkpointing_enable(gradient_checkpointing_kwargs)

    def gradient_checkpointing_disable(self) -> None:
        self.pretrained_model.activation_checkpointing_disable()

    def enable_input_require_grads(self) -> None:
        self.pretrained_model.enable_input_require_grads()

    def save_pretrained(self, save_directory: str | os.PathLike[str], **kwargs: Any) -> None:
        """Write TRL 0.11's format, on the first process. Under ZeRO-3 every process must call this."""
        model_files.save(self, Path(save_directory), kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str | None:
        return hub.push(self.save_pretrained, repo_id, **kwargs)

    def _has_plain_head(self) -> bool:
        """Whether the logits are known to be the head's output, token by token. A user's class may do anything."""
        return type(backbone(self)).__module__.startswith("transformers.") and (
            self.config.model_type not in ("prophetnet", "xlnet", "reformer", "fsmt", "mamba", "falcon_mamba")
        )

    def _check(self, model: Any) -> None:
        name = type(model).__name__
        if not isinstance(model, PreTrainedModel | PeftModel):
            raise UsageError(f"A value head goes on a `PreTrainedModel` or a `PeftModel`; got {name}.")
        if isinstance(model, PeftModel) and model.active_peft_config.is_prompt_learning:
            raise UsageError("Prompt-learning adapters shift the token positions, which PPO cannot follow. Use LoRA.")
        if model.get_output_embeddings() is None:
            raise UsageError(f"{name} has no language-model head. Load it with `{self._loader.__name__}`.")
        if getattr(model.config, "is_encoder_decoder", False) != self.is_encoder_decoder:
            other = "CausalLM" if self.is_encoder_decoder else "Seq2SeqLM"
            raise UsageError(f"{name} needs `AutoModelFor{other}WithValueHead`.")
        if len(devices := set(getattr(model, "hf_device_map", {}).values())) > 1 and devices & {"cpu", "disk"}:
            raise UsageError(f"{name} is partly offloaded by its `device_map`, and cannot train. Use ZeRO-3 for that.")


class AutoModelForCausalLMWithValueHead(ModelWithValueHead):
    """A decoder-only language model with a value head."""

    _loader = AutoModelForCausalLM
    is_encoder_decoder = False


class AutoModelForSeq2SeqLMWithValueHead(ModelWithValueHead):
    """An encoder-decoder language model with a value head on its decoder."""

    _loader = AutoModelForSeq2SeqLM
    is_encoder_decoder = True


def backbone(model: ModelWithValueHead) -> Any:
    """The language model, without PEFT's wrapper."""
    return model.pretrained_model.get_base_model() if model.is_peft_model else model.pretrained_model


def _pick(per_token: Tensor, slots: Tensor) -> Tensor:
    return per_token.flatten(0, 1).index_select(0, slots.to(per_token.device))
