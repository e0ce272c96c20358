"""A model that runs in this process. It is loaded only if something has to be computed."""

import gc
from base64 import b64decode, b64encode
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import astuple
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import constants
from safetensors.torch import load, save
from transformers import GenerationConfig

from ..distributed import ranks
from ..errors import UsageError
from ..evaluation.checks import Answer, Question
from ..evaluation.checks.asking import Asker
from ..lm.adapters import merged_if_exact
from ..lm.batching import batched, end_tokens, inner_model, pad_batch, pad_token
from ..lm.continuous_batching import generate_each
from ..lm.cpu_kernels import onednn_linears
from ..lm.loading import hub_options, load_adapter, load_config, load_model, load_tokenizer, model_class
from ..lm.logprobs import Pair, label_losses, shared_logits
from ..lm.reasoning import Reply
from ..lm.replay import ReplayRow, from_table, kl_from, recorded, to_table
from ..lm.rows import Row
from ..lm.tokenization import Tokens
from ..messages import explained
from ..versions import installed_versions
from .harness import Sample, Tasks
from .names import Weights, adapted_class
from .store import Done, Store, digest

_SCORED_ROWS = 8  # in a pass that keeps the logits of whole answers
_NOT_THE_MODELS = ("_name_or_path", "transformers_version", "use_cache", "base_model_name_or_path")


class LocalModel:
    """`under` is the base of an adapter. Answers to the user's prompts are kept in `folder`, and ours in the cache."""

    def __init__(
        self,
        weights: Weights,
        under: Weights | None,
        fallback: Weights | None,
        *,
        device: torch.device,
        dtype: str,
        batch_size: int,
        folder: Path,
        as_served: bool,
    ) -> None:
        self.weights, self.name, self.role, self._under = weights, weights.name, weights.role, under
        self._device, self._dtype, self.batch_size, self._folder = device, dtype, batch_size, folder
        whole = under or weights
        self.config = load_config(whole.name, role=whole.role, **whole.options)
        kinds = [*(self.config.architectures or ()), weights.adapter and weights.adapter.task_type]
        if any(str(kind).endswith(("Classification", "_CLS")) for kind in kinds):  # it would get a random head
            raise UsageError(f"The {self.role} `{self.name}` is a classifier, and generates no text to compare.")
        self.tokenizer = _tokenizer(weights, under or fallback)
        self.asker = Asker(self.tokenizer, self.config, self._end_tokens(), as_served=as_served)
        self._model: Any = None

    @cached_property
    def vocabulary(self) -> str:
        return digest(self.tokenizer.get_vocab())

    @cached_property
    def fingerprint(self) -> str:
        """Of all that decides the reply to given tokens. A prompt's tokens stand for its template."""
        configs = [self.config.to_dict(), *([self.weights.adapter.to_dict()] if self.weights.adapter else [])]
        fields = [{k: sorted(v) if isinstance(v, set) else v for k, v in each.items()} for each in configs]
        settings = [{key: value for key, value in each.items() if key not in _NOT_THE_MODELS} for each in fields]
        weights = [each.checksums for each in (self.weights, self._under) if each]
        model = digest([weights, settings, self.vocabulary, self.asker.stops, self._dtype, self._device.type])
        return digest([model, installed_versions("torch", "transformers", "peft")])

    def describe(self) -> dict[str, Any]:
        template = self.tokenizer.chat_template if self.asker.has_template else None
        return {
            "name": self.name,
            "kind": f"{self.weights.adapter.peft_type.value} adapter" if self.weights.adapter else "full model",
            "revision": self.weights.revision,
            "weights": digest(self.weights.checksums)[:12],
            "dtype": str(self.config.dtype).removeprefix("torch.") if self._dtype == "auto" else self._dtype,
            "tokenizer": self.vocabulary[:12],
            "chat_template": template and digest(template)[:12],
            "end_tokens": [self.tokenizer.decode([token]) for token in self.asker.stops],
        }

    def problem(self, question: Question, limit: int) -> str:
        """Why this cannot be asked, if it cannot."""
        try:
            self.asker.tokens(question, limit)
        except UsageError as error:
            return str(error)
        return ""

    def answers(self, questions: Sequence[Question], limits: Sequence[int], *, private: bool) -> list[Answer]:
        prompts = list(map(self.asker.tokens, questions, limits))
        return list(map(self.asker.answer, questions, prompts, self.replies(prompts, limits, private=private)))

    def replies(self, prompts: Sequence[Tokens], limits: Sequence[int], *, private: bool) -> list[Reply]:
        def compute(new: list[tuple[Tokens, int]], done: Done) -> None:
            def keep(index: int, reply: Reply) -> None:
                done(index, astuple(reply))

            options: dict[str, Any] = {"stops": self.asker.stops, "batch_size": self.batch_size}
            generate_each(self.model, self.tokenizer, [p for p, _ in new], [n for _, n in new], keep, **options)

        store = self._private if private else self._shared
        found = store.values(list(zip(prompts, limits, strict=True)), compute, f"The {self.role} answers")
        return [Reply(*each) for each in found]

    def probabilities(self, pairs: Sequence[Pair]) -> list[ReplayRow]:
        """Along these answers to our prompts."""

        def score(batch: Sequence[Any]) -> list[str]:
            rows = recorded(self.model, [pair for _, pair in batch])
            return [b64encode(save(to_table([row]))).decode() for row in rows]

        found = self._scored(self._shared, [("probabilities", pair) for pair in pairs], score, _SCORED_ROWS)
        return [from_table(load(b64decode(text)))[0] for text in found]

    def divergences(self, other: "LocalModel", rows: Sequence[ReplayRow]) -> list[float]:
        """The KL per token from the `other` model, whose `probabilities` these rows are."""
        inputs = [(other.fingerprint, n, row.prompt, row.answer) for n, row in enumerate(rows)]

        def score(batch: Sequence[Any]) -> list[float]:
            return kl_from([rows[each[1]] for each in batch], self.model, shared_logits).tolist()

        return self._scored(self._shared, inputs, score, _SCORED_ROWS)

    def losses(self, rows: Sequence[Row]) -> list[float]:
        """The sum over each tokenised row's labels. Rows may be long, and so go one by one."""

        def score(batch: Sequence[Row]) -> list[float]:
            return label_losses(self.model, pad_batch(batch, pad_token(self.tokenizer))).tolist()

        return self._scored(self._private, rows, score, 1)

    def samples(self, tasks: Tasks) -> dict[str, dict[int, Sample]]:
        """The harness keeps the logits of whole prompts, and so gets small batches."""
        size, store = min(self.batch_size, _SCORED_ROWS), self._shared if tasks.is_public else self._private
        return tasks.run(self.model, self.tokenizer, store, chat=self.asker.has_template, batch_size=size)

    @property
    def model(self) -> Any:
        if self._model is None:
            self._model = self._load(self.weights, None) if self._under is None else self._adapt(None)
        return self._model

    def succeed(self, base: "LocalModel") -> None:
        """Free the base model, whose work is done, or put this adapter on it. Two models are never in memory."""
        loaded, base._model = base._model, None
        if loaded is not None and self._under is base.weights:
            wanted = adapted_class(self.weights, base.weights)
            if wanted is model_class(base.name, **base.weights.options):
                self._model = self._adapt(loaded)
        del loaded
        gc.collect()
        if torch.accelerator.is_available():
            torch.accelerator.empty_cache()

    def _adapt(self, base: Any) -> Any:
        assert self._under is not None
        if base is None:
            base = self._load(self._under, adapted_class(self.weights, self._under).from_pretrained)
        # PEFT would only warn of weights that it leaves out, and the comparison would be of another model.
        with explained(f"`{self.name}` does not fit `{self._under.name}`", RuntimeError, ValueError):
            adapted = load_adapter(base, self.name, {"strict_adapter_check": "error"}, **self.weights.options)
        return merged_if_exact(adapted.eval())

    def _load(self, weights: Weights, from_pretrained: Any) -> Any:
        spreads = ranks.world_size() == 1 and self._device.type != "cpu"  # over all of this machine's GPUs
        options = {"dtype": self._dtype, "device_map": "auto" if spreads else {"": self._device}, **weights.options}
        return load_model(weights.name, from_pretrained, role=self.role, **options).eval()

    def _scored(self, store: Store, inputs: Sequence[Any], score: Any, size: int) -> list[Any]:
        def compute(new: list[Any], done: Done) -> None:
            with torch.no_grad(), onednn_linears(inner_model(self.model), packed=False):
                for places in batched(range(len(new)), size):
                    for place, value in zip(places, score([new[each] for each in places]), strict=True):
                        done(place, value)

        return store.values(inputs, compute, f"The {self.role} is scored")

    @cached_property
    def _shared(self) -> Store:
        return Store(Path(constants.HF_ASSETS_CACHE, "hfplugins", "compare", f"{self.fingerprint}.jsonl"))

    @cached_property
    def _private(self) -> Store:
        return Store(self._folder / f"{self.fingerprint}.jsonl")

    def _end_tokens(self) -> list[int]:
        """Its tokenizer's, and those of its generation config, which an adapter leaves to its base."""
        for weights in filter(None, (self.weights, self._under)):
            with suppress(OSError):
                saved = GenerationConfig.from_pretrained(weights.name, **hub_options(weights.options))
                return end_tokens(self.tokenizer, saved.eos_token_id)
        return end_tokens(self.tokenizer, getattr(self.config.get_text_config(), "eos_token_id", None))


def _tokenizer(weights: Weights, fallback: Weights | None) -> Any:
    """The model's own or its run's, or else that of the `fallback`."""
    try:
        return load_tokenizer([weights.name, weights.run], **weights.options)
    except UsageError:
        if fallback is None:
            raise
    return load_tokenizer([fallback.name], **fallback.options)
