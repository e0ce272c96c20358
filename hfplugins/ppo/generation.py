"""Sampling responses from the distribution that `step` scores."""

import copy
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import GenerationConfig, StoppingCriteria, StoppingCriteriaList, StopStringCriteria

from ..distributed import ranks
from ..distributed.parameters import is_partitioned
from ..distributed.passes import unsharded
from ..errors import UsageError, check_count
from ..isolation import eval_mode
from ..lm.batching import end_tokens, pad_token
from ..lm.generation import neutral_generation_config
from .config import PPOConfig

# For the warning: settings that make the sampled distribution differ from the scored one, and where they do not.
_NEUTRAL: dict[str, Any] = {
    "top_k": 0,
    "top_p": 1.0,
    "top_h": None,
    "min_p": None,
    "typical_p": 1.0,
    "epsilon_cutoff": 0.0,
    "eta_cutoff": 0.0,
    "repetition_penalty": 1.0,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": None,
    "num_beams": 1,
    "bad_words_ids": None,
    "suppress_tokens": None,
    "begin_suppress_tokens": None,
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
    "sequence_bias": None,
    "exponential_decay_length_penalty": None,
    "encoder_repetition_penalty": 1.0,
    "encoder_no_repeat_ngram_size": 0,
    "guidance_scale": 1.0,
    "watermarking_config": None,
}
_FIELDS = frozenset(vars(GenerationConfig()))
LENGTHS = {"max_new_tokens", "max_length", "length_sampler"}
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


@dataclass(frozen=True)
class Request:
    """A call of the trainer's `generate`. `options` are keywords for the model's, and for padding."""

    queries: list[Tensor]
    options: dict[str, Any]
    length_sampler: Callable[[], int] | None
    batch_size: int
    return_prompt: bool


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


class Generator:
    def __init__(self, config: PPOConfig, tokenizer: Any, device: torch.device) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._pad = pad_token(tokenizer)
        self._device = device
        self._warned = False

    def request(
        self,
        queries: list[Tensor],
        given: dict[str, Any],
        *,
        single: bool,
        length_sampler: Callable[[], int] | None,
        batch_size: int | None,
        return_prompt: bool,
    ) -> Request:
        """What is `given` wins over the config's `generation_kwargs`. A `single` query's rows stay padded."""
        options = merged(self._config.generation_kwargs, given, {"remove_padding": False} if single else {})
        default_sampler, default_size = options.pop("length_sampler", None), options.pop("batch_size", 4)
        if length_sampler is None and not given.keys() & LENGTHS:
            length_sampler = default_sampler
        if single and length_sampler is not None:  # policy and reference get one length
            options["max_new_tokens"], length_sampler = int(length_sampler()), None
        batch_size = check_count("batch_size", default_size if batch_size is None else batch_size)
        return Request(queries, options, length_sampler, batch_size, return_prompt)

    @torch.no_grad()
    def __call__(self, prepared: nn.Module, model: Any, request: Request) -> list[Tensor]:
        """`num_return_sequences` responses to each query, in order. `model` is `prepared` without its wrapper."""
        options = dict(request.options)
        multiple, trims = options.pop("pad_to_multiple_of", None) or 1, options.pop("remove_padding", True)
        settings = self._settings(model, options)
        criteria = list(settings.pop("stopping_criteria", None) or ())
        if strings := settings.get("stop_strings", model.pretrained_model.generation_config.stop_strings):
            criteria.append(StopStringCriteria(settings.pop("tokenizer", self._tokenizer), strings))
        settings["stop_strings"] = None
        chunks = ranks.groups(request.queries, request.batch_size)
        stays_sharded = is_partitioned(model) and not self._config.ds3_gather_for_generation
        if stays_sharded and len(set(ranks.gather(len(chunks)))) > 1:
            raise UsageError(
                "With `ds3_gather_for_generation=False`, every process must generate equally many batches."
            )
        responses, synced = [], stays_sharded and ranks.count() > 1
        with eval_mode(model), unsharded(prepared) if not stays_sharded else torch.no_grad():
            for chunk in chunks:
                if request.length_sampler is not None:
                    settings["max_new_tokens"] = int(request.length_sampler())
                inputs = self._padded(chunk, multiple, left=not model.is_encoder_decoder)
                stops = _Stops(criteria)
                inputs |= {"stopping_criteria": StoppingCriteriaList([stops])} if criteria else {}
                rows = model.generate(**inputs, **_keywords(model, settings), synced_gpus=synced)
                # An encoder-decoder's rows hold no query, and begin with the decoder's start token.
                new = 1 if model.is_encoder_decoder else inputs["input_ids"].size(1)
                for index, row in enumerate(rows):
                    query = chunk[index * len(chunk) // len(rows)]
                    start = 0 if model.is_encoder_decoder else new - len(query) * request.return_prompt
                    if trims:  # beams change rows as they go
                        row = row[: stops.ends.get(index) if settings.get("num_beams", 1) == 1 else None]
                        row = row[: new + self._length(row[new:], model, settings)]
                    responses.append(row[start:])
        return responses

    def _settings(self, model: Any, options: dict[str, Any]) -> dict[str, Any]:
        """What the user gave, and of the model's generation config only where a response ends."""
        given = dict(options)
        if wrong := [name for name in _WRONG_FOR_GENERATE if given.get(name) is not None and given[name] is not False]:
            raise UsageError(f"`generate` does not take `{wrong[0]}`. For that, call the model's own `generate`.")
        given.pop("synced_gpus", None)
        inherited = model.pretrained_model.generation_config
        defaults = {"pad_token_id": self._pad, "do_sample": (given.get("num_beams") or 1) == 1}
        if not given.keys() & LENGTHS:
            defaults |= {"max_length": inherited.max_length, "max_new_tokens": inherited.max_new_tokens}
        if inherited.eos_token_id is None:
            defaults["eos_token_id"] = self._tokenizer.eos_token_id
        if not (defaults | given)["do_sample"]:
            self._warn("`do_sample` is off")
            return defaults | given
        defaults["temperature"] = float(self._config.temperature)
        neutral = _NEUTRAL | {"temperature": defaults["temperature"]}
        if given.get("top_k") is not None:
            given["top_k"] = int(given["top_k"])  # scripts of the time write 0.0
        differing = [n for n in neutral if given.get(n) not in (None, neutral[n], 0, -1)]
        if differing:
            self._warn(", ".join(f"`{name}` is {given[name]}" for name in differing))
        return defaults | {name: value for name, value in given.items() if value is not None or name not in neutral}

    def _warn(self, cause: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"{cause}, but `step` scores responses as plain samples at `PPOConfig.temperature` "
                f"({self._config.temperature}). Training on these biases the update, and can make the KL negative.",
                stacklevel=7,
            )

    def _padded(self, queries: Sequence[Tensor], multiple: int, left: bool) -> dict[str, Any]:
        width = -(-max(map(len, queries)) // multiple) * multiple

        def pad(row: Tensor, value: int) -> Tensor:
            return nn.functional.pad(row, (width - len(row), 0) if left else (0, width - len(row)), value=value)

        return {
            "input_ids": torch.stack([pad(query, self._pad) for query in queries]).to(self._device),
            "attention_mask": torch.stack([pad(torch.ones_like(query), 0) for query in queries]).to(self._device),
        }

    def _length(self, new_tokens: Tensor, model: Any, settings: dict[str, Any]) -> int:
        """Up to and including the first EOS."""
        eos = settings.get("eos_token_id", model.pretrained_model.generation_config.eos_token_id)
        ends, tokens = end_tokens(self._tokenizer, eos), new_tokens.tolist()
        return next((index + 1 for index, token in enumerate(tokens) if token in ends), len(tokens))


def _keywords(model: Any, settings: dict[str, Any]) -> dict[str, Any]:
    """For the model's `generate`, which would fill what loose keywords leave unset from the model's own config."""
    fields = {name: value for name, value in settings.items() if name in _FIELDS}
    others = {name: value for name, value in settings.items() if name not in _FIELDS}
    return {"generation_config": neutral_generation_config(model.pretrained_model, **fields), **others}


def _is_setting(name: str) -> bool:
    return not name.startswith("_") and name != "transformers_version"
