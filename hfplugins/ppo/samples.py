"""The arguments of `step`: checked before anything is computed from them, and laid out as a model's inputs."""

import heapq
import inspect
import math
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError
from ..lm.batching import Tree, end_tokens, fits_a_tree, is_packable, tree_inputs
from .config import PPOConfig
from .generation import merged
from .models import ModelWithValueHead, backbone

_LARGEST_SCORE = 1e15  # its square, summed over a batch, is still finite in fp32
_ROW_WIDTHS = (1, 2, 3, 4, 8)  # that packing tries, in lengths of the longest sequence
_WORTH_PACKING = 0.9  # of the padded size
_LARGEST_TREE = 1024  # tokens, beyond which attention over one row costs what the shared query saves


@dataclass(frozen=True)
class Sample:
    """A query with its response and score. Its tensors are on the CPU."""

    query: Tensor
    response: Tensor
    score: float
    mask: Tensor  # one flag for each scored token, which are the last of the response
    token_inputs: dict[str, Tensor]


class SampleReader:
    """Checks a user's queries and samples. An error names the one that is wrong."""

    def __init__(self, config: PPOConfig, model: ModelWithValueHead, tokenizer: Any) -> None:
        self._config = config
        self._tokenizer = tokenizer
        self._encoder_decoder = model.is_encoder_decoder
        inherited = getattr(getattr(model.pretrained_model, "generation_config", None), "eos_token_id", None)
        self._ends = end_tokens(tokenizer, merged(config.generation_kwargs).get("eos_token_id", inherited))
        text = model.config.get_text_config(decoder=True)
        self._vocabulary = getattr(text, "vocab_size", math.inf)
        self.max_length = config.max_length or getattr(text, "max_position_embeddings", None) or math.inf
        _check_takes(model, list(config.token_input_padding))

    def read(self, queries: Any, responses: Any, scores: Any, masks: Any, token_inputs: Any) -> list[Sample]:
        streams = self._streams(token_inputs)
        named = {"queries": queries, "responses": responses, "scores": scores}
        named |= {} if masks is None else {"response_masks": masks}
        for name, values in (named | {f"token_inputs[{name!r}]": each for name, each in streams.items()}).items():
            if isinstance(values, str | Mapping) or not hasattr(values, "__len__") or not getattr(values, "ndim", 1):
                raise UsageError(f"`{name}` must be a list with one entry per sample; got {type(values).__name__}.")
            if len(values) != self._config.batch_size:
                raise UsageError(f"`{name}` has {len(values)} entries, and `batch_size` is {self._config.batch_size}.")
        samples = []
        for index, (query, response, score) in enumerate(zip(queries, responses, scores, strict=True)):
            own = {name: each[index] for name, each in streams.items()}
            try:
                samples.append(self._sample(query, response, score, None if masks is None else masks[index], own))
            except UsageError as error:
                raise UsageError(f"Sample {index}: {error}") from None
        for name in streams:
            kinds = [
                (sample.token_inputs[name].dtype, tuple(sample.token_inputs[name].shape[1:])) for sample in samples
            ]
            if (odd := next((i for i, kind in enumerate(kinds) if kind != kinds[0]), None)) is not None:
                raise UsageError(f"Sample {odd}: `{name}` has {kinds[odd]} per token, and sample 0 has {kinds[0]}.")
        return samples

    def queries(self, values: Iterable[Any]) -> list[Tensor]:
        """The queries of a call of `generate`."""
        queries = []
        for index, value in enumerate(values):
            try:
                queries.append(self.query(value))
            except UsageError as error:
                raise UsageError(f"Query {index}: {error} `generate` takes one query or a list of them.") from None
        return queries

    def query(self, value: Any) -> Tensor:
        if len(query := self._tokens("query", value)) == 0:
            raise UsageError("the query is empty, so nothing predicts the first token. Give it at least a BOS token.")
        return query

    def _streams(self, token_inputs: Any) -> Mapping[str, Sequence[Any]]:
        streams, declared = {} if token_inputs is None else token_inputs, self._config.token_input_padding
        if not isinstance(streams, Mapping):
            raise UsageError("`token_inputs` must map each name to a list with one tensor per sample.")
        if name := next((name for name in streams if name not in declared), None):
            raise UsageError(
                f"`token_inputs` has `{name}`, which is not declared. Give its filler in the config: "
                f"`token_input_padding={{{name!r}: 0}}`."
            )
        if name := next((name for name in declared if name not in streams), None):
            raise UsageError(f"`token_input_padding` declares `{name}`, but `token_inputs` does not have it.")
        return streams

    def _sample(self, query: Any, response: Any, score: Any, mask: Any, streams: dict[str, Any]) -> Sample:
        query, response = self.query(query), self._tokens("response", response)
        total = len(query) + len(response)
        if (length := max(len(query), len(response)) if self._encoder_decoder else total) > self.max_length:
            raise UsageError(f"it has {length} tokens, and `max_length` is {self.max_length}.")
        trained = _read_mask(mask, len(response)) & ~self._padding(response)
        if self._encoder_decoder:
            trained = trained[1:]  # the decoder's start token comes first
        return Sample(
            query,
            response,
            _read_score(score),
            trained,
            {name: _read_stream(name, stream, total) for name, stream in streams.items()},
        )

    def _tokens(self, name: str, value: Any) -> Tensor:
        tokens = _tensor(f"the {name}", value)
        if tokens.ndim != 1:
            hint = " `squeeze()` turns a single token into this; use `[0]`." if tokens.ndim == 0 else ""
            raise UsageError(f"the {name} must have one dimension; its shape is {tuple(tokens.shape)}.{hint}")
        if len(tokens) and (tokens.is_floating_point() or tokens.dtype == torch.bool):
            raise UsageError(f"the {name} must hold token ids; its dtype is {tokens.dtype}.")
        tokens = tokens.long()
        if len(outside := tokens[(tokens < 0) | (tokens >= self._vocabulary)]):
            raise UsageError(f"the {name} has the id {int(outside[0])}, and the model has {self._vocabulary} tokens.")
        return tokens

    def _padding(self, response: Tensor) -> Tensor:
        """The pad tokens that follow a closing EOS, as in a 2-D `generate`. The policy did not pick them."""
        tokens = response.tolist()
        end, fillers = len(tokens), {self._tokenizer.pad_token_id, *self._ends}
        while end > 1 and tokens[end - 1] in fillers and tokens[end - 2] in fillers:
            end -= 1
        return torch.arange(len(tokens)) >= (end if tokens and tokens[end - 1] in self._ends else len(tokens))


@dataclass(frozen=True)
class Batch:
    """A mini-batch as a model takes it."""

    inputs: dict[str, Any]
    slots: Tensor  # for each scored token, where in the flattened rows it is predicted
    targets: Tensor  # those tokens


@dataclass(frozen=True)
class _Grid:
    """Where the tokens of some sequences go, in order, among `shape`'s flattened places."""

    shape: tuple[int, int]
    places: list[Tensor]

    @classmethod
    def padded(cls, lengths: Sequence[int]) -> "_Grid":
        width = max(*lengths, 1)
        return cls((len(lengths), width), [row * width + torch.arange(n) for row, n in enumerate(lengths)])

    @classmethod
    def packed(cls, lengths: Sequence[int], hidden_size: int) -> "_Grid":
        """Wide rows need less padding, but attention is paid for over a whole row. The cheapest width is taken."""

        def cost(grid: _Grid) -> float:  # at a width of about four hidden sizes, attention costs as much as the rest
            return math.prod(grid.shape) * (4 * hidden_size + grid.shape[1])

        counts = {math.ceil(sum(lengths) / (width * max(lengths))) for width in _ROW_WIDTHS}
        return min((cls._in_rows(lengths, count) for count in sorted(counts)), key=cost)

    @classmethod
    def _in_rows(cls, lengths: Sequence[int], count: int) -> "_Grid":
        """The longest sequences go first, each to the emptiest row."""
        rows, starts = [(0, row) for row in range(count)], {}
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            filled, row = starts[index] = rows[0]
            heapq.heapreplace(rows, (filled + lengths[index], row))
        width, _ = max(rows)
        firsts = [row * width + filled for _, (filled, row) in sorted(starts.items())]
        return cls((count, width), [torch.arange(first, first + n) for first, n in zip(firsts, lengths, strict=True)])

    def fill(self, sequences: Sequence[Tensor], filler: Any) -> Tensor:
        """What a sequence has beyond its places is left out."""
        values = torch.cat([sequence[: len(own)] for sequence, own in zip(sequences, self.places, strict=True)])
        flat = values.new_full((math.prod(self.shape), *values.shape[1:]), filler)
        flat[torch.cat(self.places)] = values
        return flat.unflatten(0, self.shape)

    def attention_mask(self) -> Tensor:
        return self.fill([torch.ones_like(own) for own in self.places], 0)

    def position_ids(self) -> Tensor:
        return self.fill([torch.arange(len(own)) for own in self.places], 0)


class Batcher:
    """Packs or pads samples for all of `models`. Padding goes on the right, where it changes no position."""

    def __init__(
        self,
        models: Sequence[ModelWithValueHead],
        pad_token_id: int,
        fillers: Mapping[str, Any],
        collator: Callable[..., Any] | None,
    ) -> None:
        self._encoder_decoder = models[0].is_encoder_decoder
        self._config = models[0].config
        self._pad = pad_token_id
        self._fillers = fillers
        self._collator = collator
        self._backbones = backbones = list(map(backbone, models))
        self._packs = collator is None and not fillers and all(map(is_packable, backbones))
        self._takes_positions = all("position_ids" in inspect.signature(b.forward).parameters for b in backbones)

    def __call__(self, samples: Sequence[Sample]) -> Batch:
        if shared := self._sharing_a_query(samples):
            return shared
        if self._encoder_decoder:
            _, inputs = self._lay_out([s.query for s in samples], samples, lambda s: slice(len(s.query)))
            sequences = [sample.response for sample in samples]
            grid, decoder = self._lay_out(sequences, samples, lambda s: slice(len(s.query), None))
            inputs |= {f"decoder_{name}": value for name, value in decoder.items()}
        else:
            sequences = [torch.cat([sample.query, sample.response]) for sample in samples]
            grid, inputs = self._packed(sequences) or self._lay_out(sequences, samples, lambda s: slice(None))
        firsts = [len(sequence) - len(sample.mask) for sequence, sample in zip(sequences, samples, strict=True)]
        spans = list(zip(sequences, grid.places, firsts, strict=True))
        return Batch(
            inputs,
            torch.cat([places[first - 1 : len(sequence) - 1] for sequence, places, first in spans]),
            torch.cat([sequence[first:] for sequence, _, first in spans]),
        )

    def _sharing_a_query(self, samples: Sequence[Sample]) -> Batch | None:
        """One row, in which a long query is computed once for all of its responses."""
        query, answers = samples[0].query, [len(sample.response) for sample in samples]
        size, dtypes = len(query) + sum(answers), {each.dtype for each in self._backbones}
        if not (self._packs and len(dtypes) == 1 and all(answers) and size <= _LARGEST_TREE):
            return None
        if 2 * size > len(query) * len(samples) + sum(answers) or not all(each.query.equal(query) for each in samples):
            return None
        if not all(fits_a_tree(each, len(query) + max(answers)) for each in self._backbones):
            return None
        tree = Tree()
        for sample in samples:
            tree.add(query.tolist(), sample.response.tolist())
        inputs = tree_inputs([tree], dtypes.pop())
        return Batch(inputs, torch.tensor(tree.predicting), torch.cat([sample.response for sample in samples]))

    def _packed(self, sequences: list[Tensor]) -> tuple[_Grid, dict[str, Any]] | None:
        if not self._packs:
            return None
        lengths = [max(len(sequence) - 1, 1) for sequence in sequences]  # a last token predicts nothing
        grid = _Grid.packed(lengths, self._config.hidden_size)
        if math.prod(grid.shape) > _WORTH_PACKING * len(lengths) * max(lengths):
            return None
        return grid, {"input_ids": grid.fill(sequences, self._pad), "position_ids": grid.position_ids()}

    def _lay_out(
        self, sequences: list[Tensor], samples: Sequence[Sample], part: Callable[[Sample], slice]
    ) -> tuple[_Grid, dict[str, Any]]:
        """`part` is the stretch of a sample's side inputs that goes with its sequence."""
        if self._collator is None:
            grid = _Grid.padded([len(sequence) for sequence in sequences])
            inputs = {"input_ids": grid.fill(sequences, self._pad), "attention_mask": grid.attention_mask()}
        else:
            grid, inputs = self._collated(self._collator, sequences)
        for name, filler in self._fillers.items():
            inputs[name] = grid.fill([sample.token_inputs[name][part(sample)] for sample in samples], filler)
        return grid, inputs

    def _collated(self, collator: Callable[..., Any], sequences: list[Tensor]) -> tuple[_Grid, dict[str, Any]]:
        inputs = dict(collator([{"input_ids": ids, "attention_mask": torch.ones_like(ids)} for ids in sequences]))
        inputs.pop("labels", None)
        lengths, mask = [len(sequence) for sequence in sequences], inputs.get("attention_mask")
        if mask is None or mask.ndim != 2 or mask.sum(1).tolist() != lengths:
            raise UsageError("`training_data_collator` must keep every token, and mark it in a 2-D `attention_mask`.")
        grid = _Grid((len(mask), mask.size(1)), list(mask.flatten().nonzero()[:, 0].cpu().split(lengths)))
        if self._takes_positions and not self._encoder_decoder:  # it may have padded on the left
            inputs.setdefault("position_ids", grid.position_ids())
        return grid, inputs


def _tensor(what: str, value: Any) -> Tensor:
    try:
        return torch.as_tensor(value).detach().cpu()
    except (TypeError, ValueError, RuntimeError):
        raise UsageError(f"{what} must be a tensor or numbers; got {type(value).__name__}.") from None


def _read_score(value: Any) -> float:
    if (score := _tensor("the score", value)).numel() != 1:
        raise UsageError(f"the score must be one number; its shape is {tuple(score.shape)}.")
    if not abs(number := float(score)) < _LARGEST_SCORE:
        raise UsageError(f"the score is {number}. It must be finite, and below {_LARGEST_SCORE:g} in size.")
    return number


def _read_mask(value: Any, length: int) -> Tensor:
    mask = torch.ones(length) if value is None else _tensor("the response mask", value)
    if mask.shape != (length,):
        raise UsageError(f"the response has {length} tokens, and its mask has the shape {tuple(mask.shape)}.")
    if not ((mask == 0) | (mask == 1)).all():
        raise UsageError("the response mask must hold only 0 and 1.")
    return mask.bool()


def _read_stream(name: str, value: Any, length: int) -> Tensor:
    stream = _tensor(f"`{name}`", value)
    if stream.shape[:1] != (length,):
        raise UsageError(f"query and response have {length} tokens, and `{name}` has the shape {tuple(stream.shape)}.")
    if not stream.isfinite().all():
        raise UsageError(f"`{name}` is not finite at token {int((~stream.isfinite()).nonzero()[0, 0])}.")
    return stream


def _check_takes(model: ModelWithValueHead, names: list[str]) -> None:
    """Models of transformers accept any keyword, and drop those that they do not know."""
    inner = backbone(model)
    parameters = inspect.signature(inner.forward).parameters
    forwards = {type(module).forward for module in inner.modules()}
    known = {name for forward in forwards for name in inspect.signature(forward).parameters}
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    for name in [*names, *(f"decoder_{name}" for name in names if model.is_encoder_decoder)]:
        if name not in parameters and not takes_any:
            raise UsageError(f"`token_input_padding` needs `{type(inner).__name__}.forward` to take `{name}`.")
        if name not in known:
            warnings.warn(f"No `forward` in {type(inner).__name__} names `{name}`. It may be ignored.", stacklevel=4)
