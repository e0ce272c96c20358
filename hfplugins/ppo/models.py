"""Language models with a value head, and their files in the formats of TRL 0.11.

A full model is an ordinary checkpoint with two more tensors. An adapter has them in a `pytorch_model.bin` beside it.
"""

import re
import warnings
from collections.abc import Callable
from contextlib import nullcontext, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, ClassVar, Self

import torch
from huggingface_hub import HfApi
from peft import PeftConfig, PeftModel, prepare_model_for_kbit_training
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, AutoModelForSeq2SeqLM, BitsAndBytesConfig, PreTrainedModel

from ..compat import CACHE, CHECKPOINTING
from ..distributed import ranks
from ..distributed.parameters import frozen_copy, full_state_dict, gathered, is_partitioned
from ..errors import NonFiniteError, UsageError, check_choice, check_count
from ..isolation import without_router_loss
from ..lm.adapters import add_adapter
from ..lm.loading import WEIGHT_FILES, Name, SavedWeights, find_adapter, hub_options, load_model, model_class
from ..messages import explained

_HEAD, _BACKBONE = "v_head.", "pretrained_model."
_ADAPTER_HEAD_FILE = "pytorch_model.bin"
_HEAD_OPTIONS = ("summary_dropout_prob", "v_head_init_strategy", "v_head_initializer_range")
_KBIT_OPTIONS = ("use_gradient_checkpointing", "gradient_checkpointing_kwargs")


class ValueHead(nn.Module):
    """One number for each hidden state."""

    def __init__(self, width: int, dropout: float) -> None:
        super().__init__()
        self.dropout = nn.Dropout(dropout)
        self.summary = nn.Linear(width, 1)

    def forward(self, hidden_states: Tensor) -> Tensor:
        weight = self.summary.weight
        return self.summary(self.dropout(hidden_states).to(weight.device, weight.dtype))


class ModelWithValueHead(nn.Module):
    """`pretrained_model`, and a `v_head` that reads its last hidden states."""

    auto_class: ClassVar[Any]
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
        source = pretrained = pretrained_model_name_or_path
        if (token := kwargs.pop("use_auth_token", None)) is not None:  # its name in 2024
            kwargs["token"] = token
        head_options = {name: kwargs.pop(name) for name in _HEAD_OPTIONS if name in kwargs}
        kbit_options = {name: kwargs.pop(name) for name in _KBIT_OPTIONS if name in kwargs}
        peft_config = kwargs.pop("peft_config", None)
        if kwargs.pop("reward_adapter", None) is not None:
            raise UsageError("`reward_adapter` is not supported. Load the reward model apart, and pass its scores.")
        if peft_config is not None and not isinstance(peft_config, PeftConfig):
            raise UsageError(f"`peft_config` must be a `peft.PeftConfig`; got {type(peft_config).__name__}.")

        def load_base(name: str, **options: Any) -> Any:
            auto_class = model_class(source, **hub_options(kwargs, "trust_remote_code"))
            is_of_this_kind = (auto_class is AutoModelForSeq2SeqLM) == cls.is_encoder_decoder
            return (auto_class if is_of_this_kind else cls.auto_class).from_pretrained(name, *model_args, **options)

        if isinstance(source, Name):
            pretrained = load_model(source, load_base, **{"is_trainable": True, **loading_options(kwargs)})
        if peft_config is not None and isinstance(pretrained, PeftModel):
            message = "`peft_config` is ignored: the model has an adapter already, which goes on training."
            warnings.warn(message, stacklevel=2)
        elif peft_config is not None:
            if getattr(pretrained, "is_loaded_in_8bit", False) or getattr(pretrained, "is_loaded_in_4bit", False):
                pretrained = prepare_model_for_kbit_training(pretrained, **kbit_options)
            pretrained = add_adapter(pretrained, peft_config)
        model = cls(pretrained, **head_options)
        if isinstance(source, Name):
            _load_head(model.v_head, source, hub_options(kwargs))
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
        scored_slots: Tensor | None = None,
        **kwargs: Any,
    ) -> tuple[Any, ...]:
        """fp32 logits, the language-modelling loss or None, the values [rows, tokens], and the cache on request.

        `scored_slots` holds indices into the flattened tokens. Logits and values are then computed only there.
        """
        if past_key_values is not None:
            kwargs[CACHE] = past_key_values
        kwargs |= {"output_hidden_states": True, "return_dict": True}
        head = self.pretrained_model.get_output_embeddings()

        def pick(per_token: Tensor) -> Tensor:
            if scored_slots is None:
                return per_token
            return per_token.flatten(0, 1).index_select(0, scored_slots.to(per_token.device))

        picks_early = scored_slots is not None and self._has_plain_head()
        picking = head.register_forward_pre_hook(lambda _, args: pick(args[0])[None]) if picks_early else nullcontext()
        with picking, without_router_loss(self):
            output = self.pretrained_model(input_ids=input_ids, attention_mask=attention_mask, **kwargs)
        states = output.decoder_hidden_states if self.is_encoder_decoder else output.hidden_states
        if not states or states[-1].ndim != 3:
            raise UsageError(f"{type(backbone(self)).__name__} returns no hidden state per token for the value head.")
        logits = output.logits.squeeze(0) if picks_early else pick(output.logits)
        result = logits.float(), output.loss, self.v_head(pick(states[-1])).squeeze(-1)
        return (*result, output.get("cache", output.get("past_key_values"))) if return_past_key_values else result

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        if is_partitioned(self):  # a rank that has finished must go on taking part in the others' passes
            kwargs.setdefault("synced_gpus", ranks.world_size() > 1)
        with without_router_loss(self):
            return self.pretrained_model.generate(*args, **kwargs)

    def gradient_checkpointing_enable(self, gradient_checkpointing_kwargs: dict[str, Any] | None = None) -> None:
        getattr(self.pretrained_model, f"{CHECKPOINTING}_enable")(gradient_checkpointing_kwargs)

    def gradient_checkpointing_disable(self) -> None:
        getattr(self.pretrained_model, f"{CHECKPOINTING}_disable")()

    def enable_input_require_grads(self) -> None:
        self.pretrained_model.enable_input_require_grads()

    def save_pretrained(self, save_directory: Name, **kwargs: Any) -> None:
        """Write TRL 0.11's format, on the first process. Under ZeRO-3 every process must call this."""
        embeddings = self.is_peft_model and kwargs.pop("save_embedding_layers", _embeddings_changed(self))
        trainable_only = self.is_peft_model and not embeddings
        state = kwargs.pop("state_dict", None) or full_state_dict(self, trainable_only=trainable_only)
        if ranks.rank() != 0:
            return
        self.check_folder(folder := Path(save_directory))
        trained = (name for name, parameter in self.named_parameters() if parameter.requires_grad and name in state)
        if broken := next((name for name in trained if not state[name].isfinite().all()), None):
            raise NonFiniteError(f"The weight {broken} is not finite, so the model is not saved.")
        kwargs.pop("safe_serialization", None)  # transformers writes nothing else now
        # ZeRO-1 and -2 keep all weights in one buffer, which a view of it would take along into the file.
        head = {key: tensor.to("cpu", copy=True) for key, tensor in state.items() if key.startswith(_HEAD)}
        rest = {key.removeprefix(_BACKBONE): tensor for key, tensor in state.items() if key not in head}
        if self.is_peft_model:
            self.pretrained_model.save_pretrained(folder, state_dict=rest, save_embedding_layers=embeddings, **kwargs)
            torch.save(head, folder / _ADAPTER_HEAD_FILE)
        else:
            self.pretrained_model.save_pretrained(folder, state_dict=rest | head, **kwargs)

    def push_to_hub(self, repo_id: str, **kwargs: Any) -> str | None:
        """Upload what `save_pretrained` writes."""
        return upload(self.save_pretrained, repo_id, **kwargs)

    def check_folder(self, folder: Path) -> None:
        """Refuse a place to save to in which this model would spoil another, or be hidden by it."""
        if folder.is_file():
            raise UsageError(f"Cannot save the model to {folder}, which is a file.")
        if self.is_peft_model and (folder / "config.json").exists() and (folder / _ADAPTER_HEAD_FILE).exists():
            raise UsageError(f"{folder} holds a full model, whose {_ADAPTER_HEAD_FILE} the value head would replace.")
        if not self.is_peft_model and (folder / "adapter_config.json").exists():
            raise UsageError(f"{folder} holds an adapter, which would be loaded in place of this full model.")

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
            raise UsageError(f"{name} has no language-model head. Load it with `{self.auto_class.__name__}`.")
        if getattr(model.config, "is_encoder_decoder", False) != self.is_encoder_decoder:
            other = "CausalLM" if self.is_encoder_decoder else "Seq2SeqLM"
            raise UsageError(f"{name} needs `AutoModelFor{other}WithValueHead`.")
        if len(devices := set(getattr(model, "hf_device_map", {}).values())) > 1 and devices & {"cpu", "disk"}:
            raise UsageError(f"{name} is partly offloaded by its `device_map`, and cannot train. Use ZeRO-3 for that.")


class AutoModelForCausalLMWithValueHead(ModelWithValueHead):
    """A decoder-only language model with a value head."""

    auto_class = AutoModelForCausalLM
    is_encoder_decoder = False


class AutoModelForSeq2SeqLMWithValueHead(ModelWithValueHead):
    """An encoder-decoder language model with a value head on its decoder."""

    auto_class = AutoModelForSeq2SeqLM
    is_encoder_decoder = True


def backbone(model: ModelWithValueHead) -> Any:
    """The language model, without PEFT's wrapper."""
    return model.pretrained_model.get_base_model() if model.is_peft_model else model.pretrained_model


def create_reference_model(model: nn.Module, num_shared_layers: int | None = None, pattern: str | None = None) -> Any:
    """A frozen copy of `model`.

    With `num_shared_layers`, all that comes before that layer is frozen in `model` too. `pattern` is a part of the
    layers' parameter names, such as `"transformer.h.{layer}"`, for when they are not found without it.
    """
    if num_shared_layers is not None:
        layer = check_count("num_shared_layers", num_shared_layers, least=0)
        marker = re.escape(pattern.format(layer=layer)) if pattern else rf"\.(h|layers|block)\.{layer}\."
        parameters = list(model.named_parameters())
        first = next((i for i, (name, _) in enumerate(parameters) if re.search(marker, name)), None)
        if first is None:
            raise UsageError(
                f"`num_shared_layers` is {layer}, but {type(model).__name__} has no layer of that number, counted "
                "from 0. Share fewer, or give `create_reference_model` a `pattern` such as 'blocks.{layer}'."
            )
        for _, parameter in parameters[:first]:
            parameter.requires_grad_(False)
    return frozen_copy(model)


def upload(
    save: Callable[[str], None],
    repo_id: str,
    *,
    private: bool | None = None,
    token: str | bool | None = None,
    branch: str | None = None,
    **upload_options: Any,
) -> str | None:
    """Upload what `save` writes, and on the first process return the commit. Other options are `upload_folder`'s."""
    with TemporaryDirectory() as folder:
        save(folder)
        if ranks.rank() != 0:
            return None
        api = HfApi(token=token)
        repo_id = api.create_repo(repo_id, private=private, exist_ok=True).repo_id
        return api.upload_folder(repo_id=repo_id, folder_path=folder, **{"revision": branch, **upload_options})


def loading_options(options: dict[str, Any]) -> dict[str, Any]:
    """The keywords of 2024, as transformers takes them now."""
    options = dict(options)
    # Weights loaded as fp32 then. Now they would keep a checkpoint's bf16, which rounds away Adam's steps of 1e-5.
    options["dtype"] = options.pop("torch_dtype", None) or options.get("dtype") or torch.float32
    bits = {name: options.pop(name) for name in list(options) if name.startswith(("load_in_", "bnb_4bit", "llm_int8"))}
    if bits.get("load_in_8bit") or bits.get("load_in_4bit"):
        if options.get("quantization_config") is not None:
            raise UsageError("Give `load_in_8bit` or `load_in_4bit`, or a `quantization_config`, but not both.")
        options["quantization_config"] = BitsAndBytesConfig(**bits)
    return options


def _load_head(head: nn.Module, name: Name, hub: dict[str, Any]) -> None:
    """Fill `head` from the model's files. If they hold none it stays as it is."""
    with explained("Cannot read the value head", UsageError):
        saved = SavedWeights(name, [_ADAPTER_HEAD_FILE] if find_adapter(name, **hub) else WEIGHT_FILES, **hub)
        state = {key.removeprefix(_HEAD): saved[key] for key in saved if key.startswith(_HEAD)}
    if state:
        misfit = f"The value head in {name} does not fit its model"
        with gathered(head.parameters(), writing=True), explained(misfit, RuntimeError):
            head.load_state_dict(state)


def _embeddings_changed(model: Any) -> bool:
    """Whether the vocabulary was resized, so that the base model's embeddings no longer fit. PEFT would ask the Hub."""
    if base := model.pretrained_model.active_peft_config.base_model_name_or_path:
        with suppress(OSError):
            saved = type(model.config).from_pretrained(base, local_files_only=True)
            return saved.get_text_config().vocab_size != model.config.get_text_config().vocab_size
    return False
