"""Samples laid out as a model's inputs. Padding goes on the right, where it changes no position and no result."""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..errors import UsageError
from ..lm.batching import is_packable
from .models import ModelWithValueHead, backbone
from .samples import Sample

_PACKED_WIDTH = 512  # attention is paid for over the whole row, so rows are joined only up to about this
_WORTH_PACKING = 0.9  # of the padded size


@dataclass(frozen=True)
class Batch:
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
    def packed(cls, lengths: Sequence[int]) -> "_Grid":
        """The longest sequences go first, each to the emptiest row."""
        filled = [0] * math.ceil(sum(lengths) / max(*lengths, _PACKED_WIDTH))
        starts = {}
        for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
            row = filled.index(min(filled))
            starts[index] = row, filled[row]
            filled[row] += lengths[index]
        width = max(filled)
        places = [starts[i][0] * width + starts[i][1] + torch.arange(n) for i, n in enumerate(lengths)]
        return cls((len(filled), width), places)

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
    def __init__(
        self,
        models: Sequence[ModelWithValueHead],
        pad_token_id: int,
        fillers: Mapping[str, Any],
        collator: Callable[..., Any] | None,
    ) -> None:
        self._encoder_decoder = models[0].is_encoder_decoder
        self._pad = pad_token_id
        self._fillers = fillers
        self._collator = collator
        backbones = list(map(backbone, models))
        self._packs = collator is None and not fillers and all(map(is_packable, backbones))
        self._takes_positions = all("position_ids" in inspect.signature(b.forward).parameters for b in backbones)

    def __call__(self, samples: Sequence[Sample]) -> Batch:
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

    def _packed(self, sequences: list[Tensor]) -> tuple[_Grid, dict[str, Any]] | None:
        lengths = [max(len(sequence) - 1, 1) for sequence in sequences]  # a last token predicts nothing
        grid = _Grid.packed(lengths)
        if not self._packs or math.prod(grid.shape) > _WORTH_PACKING * len(lengths) * max(lengths):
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
