"""Sampling responses from the distribution that `step` scores."""

import copy
import warnings
from collections.abc import Callable, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, GenerationConfig, StoppingCriteria, StoppingCriteriaList, StopStringCriteria

from ..compat import CACHE
from ..distributed import ranks
from ..distributed.parameters import is_partitioned
from ..distributed.passes import unsharded
from ..errors import UsageError, check_count
from ..isolation import eval_mode, without_router_loss
from ..lm.batching import batched, end_tokens, is_packable, pad_token, padded
from ..lm.generation import neutral_generation_config
from .config import PPOConfig
from .models import backbone

# Settings that make the sampled distribution differ from the scored one. Some are off at 1, and the others when unset.
_OFF_AT_ONE = ("top_p", "typical_p", "repetition_penalty", "encoder_repetition_penalty", "guidance_scale", "num_beams")
_OFF_UNSET = (
    *("top_k", "top_h", "min_p", "epsilon_cutoff", "eta_cutoff"),
    *("min_length", "min_new_tokens", "exponential_decay_length_penalty", "forced_bos_token_id", "forced_eos_token_id"),
    *("no_repeat_ngram_size", "encoder_no_repeat_ngram_size", "watermarking_config"),
    *("bad_words_ids", "suppress_tokens", "begin_suppress_tokens", "sequence_bias"),
)
_FIELDS = frozenset(vars(GenerationConfig()))
_LENGTHS = {"max_new_tokens", "max_length", "length_sampler"}
_OWN_CACHE = {"num_beams", "num_return_sequences", "use_cache", "cache_implementation", "prefill_chunk_size"}
_WRONG_FOR_GENERATE = ("return_dict_in_generate", "input_ids", "attention_mask")


class LengthSampler:
    """Draws a length from `min_value` up to, but not, `max_value`."""

    def __init__(self, min_value: int, max_value: int) -> None:
        self.values = list(range(check_count("min_value", min_value, least=0), check_count("max_value", max_value)))
        if not self.values:
            raise UsageError(f"`max_value` ({max_value}) is never drawn, so it must be above `min_value`.")

    def __call__(self) -> int:
        return int(np.random.choice(self.values))


@torch.no_grad()
def respond_to_batch(model: Any, queries: Tensor, txt_len: int = 20, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Sample exactly `txt_len` tokens after each row of `queries`, which has no padding. EOS does not stop it."""
    given = {"do_sample": True, "temperature": 1.0, "top_k": top_k, "top_p": top_p, "max_new_tokens": txt_len}
    config = neutral_generation_config(getattr(model, "pretrained_model", model), eos_token_id=None, **given)
    with eval_mode(model):
        tokens = model.generate(input_ids=queries, attention_mask=torch.ones_like(queries), generation_config=config)
    return tokens[:, -txt_len:]


def merged(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords for `generate`, later ones winning, with any `generation_config` spelt out."""
    settings: dict[str, Any] = {}
    for layer in layers:
        if (preset := layer.get("generation_config")) is not None:
            settings |= {k: v for k, v in copy.deepcopy(preset).to_diff_dict().items() if _is_setting(k)}
        settings |= {name: value for name, value in layer.items() if name != "generation_config"}
    return settings


def training_options(config: PPOConfig) -> dict[str, Any]:
    """The keywords with which `train()` calls the trainer's `generate`."""
    options = merged({"do_sample": True, "batch_size": config.batch_size}, config.generation_kwargs)
    if not options.keys() & _LENGTHS:
        options["max_new_tokens"] = 64
    if options.get("num_return_sequences", 1) != 1:
        raise UsageError("`train()` samples one response per row. For more, repeat the rows.")
    return options | {"return_prompt": False}


class Generator:
    """The trainer's `generate`. Of a model's own generation config it takes only where a response ends."""

    def __init__(self, config: PPOConfig, tokenizer: Any, device: torch.device) -> None:
        self._config, self._tokenizer, self._device = config, tokenizer, device
        self.warns_off_policy = True  # once

    def options(
        self, given: dict[str, Any], length_sampler: Callable[[], int] | None, batch_size: int | None, *, single: bool
    ) -> dict[str, Any]:
        """The keywords for a call. What is `given` wins over the config's. A `single` query's rows stay padded."""
        options = merged({"batch_size": 4}, self._config.generation_kwargs, given)
        options.pop("synced_gpus", None)
        if wrong := [
            name for name in _WRONG_FOR_GENERATE if options.get(name) is not None and options[name] is not False
        ]:
            raise UsageError(f"`generate` does not take `{wrong[0]}`. For that, call the model's own `generate`.")
        options["batch_size"] = check_count("batch_size", options["batch_size"] if batch_size is None else batch_size)
        if length_sampler is not None or given.keys() & _LENGTHS:
            options["length_sampler"] = length_sampler
        if single:
            options["remove_padding"] = False
            if sampler := options.pop("length_sampler", None):  # policy and reference get one length
                options["max_new_tokens"] = int(sampler())
        if options.setdefault("do_sample", (options.get("num_beams") or 1) == 1):
            options["top_k"] = int(options.get("top_k") or 0)  # scripts of the time write 0.0
            if options.get("temperature") is None:
                options["temperature"] = float(self._config.temperature)
        self._warn_if_off_policy(options)
        return options

    @torch.no_grad()
    def __call__(
        self,
        prepared: nn.Module,
        model: Any,
        queries: list[Tensor],
        return_prompt: bool,
        /,
        *,
        batch_size: int,
        length_sampler: Callable[[], int] | None = None,
        pad_to_multiple_of: int | None = None,
        remove_padding: bool = True,
        stopping_criteria: list[Any] | None = None,
        **settings: Any,
    ) -> list[Tensor]:
        """`num_return_sequences` responses to each query, in order. `model` is `prepared` without its wrapper."""
        inherited = model.pretrained_model.generation_config
        settings.setdefault("pad_token_id", pad_token(self._tokenizer))
        eos = self._tokenizer.eos_token_id if inherited.eos_token_id is None else inherited.eos_token_id
        ends = end_tokens(self._tokenizer, settings.setdefault("eos_token_id", eos))
        if not settings.keys() & _LENGTHS:
            settings |= {"max_length": inherited.max_length, "max_new_tokens": inherited.max_new_tokens}
        criteria = list(stopping_criteria or ())
        if strings := settings.pop("stop_strings", inherited.stop_strings):
            criteria.append(StopStringCriteria(settings.pop("tokenizer", self._tokenizer), strings))
        fields = {name: settings.pop(name) for name in _FIELDS & settings.keys()}

        chunks = batched(queries, batch_size)
        stays_sharded = is_partitioned(model) and not self._config.ds3_gather_for_generation
        if stays_sharded and len(set(ranks.gather(len(chunks)))) > 1:
            raise UsageError(
                "With `ds3_gather_for_generation=False`, every process must generate equally many batches."
            )
        responses, seq2seq = [], model.is_encoder_decoder
        with eval_mode(model), nullcontext() if stays_sharded else unsharded(prepared):
            for chunk in chunks:
                if length_sampler is not None:
                    fields["max_new_tokens"] = int(length_sampler())
                inputs, stops = self._padded(chunk, pad_to_multiple_of or 1, left=not seq2seq), _Stops(criteria)
                shares = not stays_sharded and not fields.keys() & _OWN_CACHE and CACHE not in settings
                rows = model.generate(
                    **inputs,
                    **(_shared_cache(model, inputs) if shares else {}),
                    **settings,
                    generation_config=neutral_generation_config(model.pretrained_model, **fields),
                    stopping_criteria=StoppingCriteriaList([stops] if criteria else []),
                    synced_gpus=stays_sharded and ranks.world_size() > 1,
                )
                # An encoder-decoder's rows hold no query, and begin with the decoder's start token.
                new = 1 if seq2seq else inputs["input_ids"].size(1)
                for index, row in enumerate(rows):
                    start = 0 if seq2seq else new - len(chunk[index * len(chunk) // len(rows)]) * return_prompt
                    if remove_padding:
                        if (fields.get("num_beams") or 1) == 1:  # beams change rows as they go
                            row = row[: stops.ends.get(index)]
                        row = row[: next((at for at, t in enumerate(row[new:].tolist(), new + 1) if t in ends), None)]
                    responses.append(row[start:])
        return responses

    def _padded(self, queries: Any, multiple: int, *, left: bool) -> dict[str, Tensor]:
        width = -(-max(map(len, queries)) // multiple) * multiple
        widest = torch.zeros(width, dtype=torch.long)  # a row that is only there to set the width
        inputs = padded([widest, *queries], self._device, filler=pad_token(self._tokenizer), left=left)
        return {name: rows[1:] for name, rows in inputs.items()}

    def _warn_if_off_policy(self, options: dict[str, Any]) -> None:
        temperature = self._config.temperature
        off = dict.fromkeys(_OFF_UNSET) | dict.fromkeys(_OFF_AT_ONE, 1) | {"temperature": temperature}
        causes = [f"`{name}` is {options[name]}" for name in off if options.get(name) not in (None, 0, -1, off[name])]
        if (causes or not options["do_sample"]) and self.warns_off_policy:
            self.warns_off_policy = False
            cause = ", ".join(causes) if options["do_sample"] else "`do_sample` is off"
            warnings.warn(
                f"{cause}, but `step` scores responses as plain samples at `PPOConfig.temperature` ({temperature}). "
                "Training on these biases the update, and can make the KL negative.",
                stacklevel=4,
            )


class _Stops(StoppingCriteria):
    """The user's criteria. It notes where they end each row, since the padding that follows may look like an EOS."""

    def __init__(self, criteria: list[Any]) -> None:
        self._criteria = StoppingCriteriaList(criteria)
        self.ends: dict[int, int] = {}

    def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
        done = self._criteria(input_ids, scores, **kwargs)
        for row in done.nonzero()[:, 0].tolist():
            self.ends.setdefault(row, input_ids.size(1))
        return done


def _shared_cache(model: Any, inputs: dict[str, Tensor]) -> dict[str, Any]:
    """Where the rows are copies of one query, the keyword for `generate` that has it computed only once."""
    tokens, inner = inputs["input_ids"], backbone(model)
    are_copies = min(tokens.shape) > 1 and inputs["attention_mask"].all() and (tokens == tokens[0]).all()
    if not (are_copies and is_packable(inner)):
        return {}
    cache = DynamicCache(config=inner.config)
    with without_router_loss(model):
        model.pretrained_model(input_ids=tokens[:1, :-1], use_cache=True, logits_to_keep=1, **{CACHE: cache})
    cache.batch_repeat_interleave(len(tokens))
    return {CACHE: cache}


def _is_setting(name: str) -> bool:
    return not name.startswith("_") and name != "transformers_version"
