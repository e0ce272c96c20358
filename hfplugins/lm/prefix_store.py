"""The keys and values of what a model has read, by token prefix, so that it reads nothing twice."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from ..compat import CACHE
from .batching import is_spread
from .last_layer import last_layer_at
from .logprobs import token_logprobs
from .prefix_cache import attention_masks
from .tokenization import Tokens

# Of a pass, beyond its first prompt. Attention is paid for over all of them, but a GPU pays more for many small passes.
_TREE_TOKENS, _ON_AN_ACCELERATOR = 512, 4  # times as many


@dataclass
class Stream:
    """A prompt and what is generated from it. `nll` becomes the mean loss of any `scored` tokens, put at `start`."""

    prompt: Tokens
    start: int = 0
    scored: Sequence[int] = ()
    nll: float = torch.nan
    new: Tokens = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)  # of `new`, if they were asked for
    index: int = 0  # among the streams of a call


class PrefixStore(DynamicCache):
    """A prefix tree with a node for each token, for a packable model whose weights stay as they are.

    It keeps the first `budget` bytes that it gets, and anything else only until the next pass.
    """

    def __init__(self, budget: int = 0) -> None:
        super().__init__()
        self.states: list[Tensor] = []  # each layer's keys, then its values: [head, node, head size]
        self._budget = budget
        self._nodes: dict[tuple[int, int], int] = {}  # by parent and token. Node 0 is the root, whose states are zero
        self._logprobs: list[dict[int, float]] = [{}]  # for each node, of the next tokens that have been scored

    def read(self, model: Any, streams: Sequence[Stream]) -> Iterator[list[tuple[Stream, list[int]]]]:
        """A pass at a time, the streams with their `nll` and with the nodes of all but their prompt's last token.

        The nodes hold until the next pass is asked for.
        """
        done, most = 0, _TREE_TOKENS * (1 if model.device.type == "cpu" else _ON_AN_ACCELERATOR)
        while done < len(streams):
            self._trim()
            known, paths, scored = len(self._logprobs), list[list[int]](), list[list[tuple[int, int]]]()
            queries, keys = dict[int, tuple[int, int, int]](), dict[int, int]()  # see `_run`
            while done + len(paths) < len(streams) and len(keys) < most + len(streams[done].prompt):
                stream = streams[done + len(paths)]
                tokens = stream.prompt[: max(len(stream.prompt) - 1, stream.start + len(stream.scored) - 1, 1)]
                paths.append(path := self._path(tokens))
                scored.append(list(zip(path[stream.start - 1 :], stream.scored, strict=False)))
                unscored = {node for node, token in scored[-1] if token not in self._logprobs[node]}
                if own := [at for at, node in enumerate(path) if node >= known or node in unscored]:
                    queries |= {path[at]: (tokens[at], at, len(paths) - 1) for at in own}
                    keys |= {node: at for at, node in enumerate(path)}
            if queries:
                wanted = {(node, token) for own in scored for node, token in own if token not in self._logprobs[node]}
                self._run(model, queries, keys, paths, sorted(wanted))
            chunk, done = streams[done : done + len(paths)], done + len(paths)
            for stream, pairs in zip(chunk, scored, strict=True):
                stream.nll = -fmean(self._logprobs[node][token] for node, token in pairs) if pairs else torch.nan
            yield [(stream, path[: len(stream.prompt) - 1]) for stream, path in zip(chunk, paths, strict=True)]

    def copy_to(self, states: Sequence[Tensor], nodes: list[list[int]]) -> None:
        """Fill `states`, each [slot, head, position, head size], with those of `nodes`: [slot, position]."""
        (heads, size, _), device = self.states[0].shape, self.states[0].device
        places = torch.tensor(nodes, device=device)[:, None] + size * torch.arange(heads, device=device)[:, None]
        for own, given in zip(self.states, states, strict=True):
            torch.index_select(own.flatten(0, 1), 0, places.flatten().to(own.device), out=given.view(-1, own.size(2)))

    def remember(self, streams: dict[int, Stream], states: Sequence[Tensor]) -> None:
        """Keep what fits of these streams, each by its slot in `states`."""
        if not self._budget:
            return
        known, most, places = len(self._logprobs), self._most(), list[tuple[int, int]]()
        for slot, stream in streams.items():
            before, tokens = len(self._logprobs), stream.prompt + stream.new
            path = self._path(tokens[:-1], most)
            places += [(slot, at) for at, node in enumerate(path) if node >= before]
            for node, token, logprob in zip(path[len(stream.prompt) - 1 :], stream.new, stream.logprobs, strict=False):
                self._logprobs[node][token] = logprob
        if places:
            self._make_room()
            slots, positions = torch.tensor(places, device=states[0].device).T
            for own, given in zip(self.states, states, strict=True):
                own[:, known : len(self._logprobs)] = given.transpose(0, 1)[
                    :, slots.to(own.device), positions.to(own.device)
                ]

    def update(self, keys: Tensor, values: Tensor, layer: int, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
        if len(self.states) == 2 * layer:
            self.states += [new.new_zeros(new.size(1), len(self._logprobs), new.size(3)) for new in (keys, values)]
        pair = self.states[2 * layer : 2 * layer + 2]
        for states, new in zip(pair, (keys, values), strict=True):
            states.index_copy_(1, self._written.to(new.device), new[0].to(states.dtype))
        return tuple(states.index_select(1, self._seen.to(states.device))[None] for states in pair)

    def _run(
        self,
        model: Any,
        queries: dict[int, tuple[int, int, int]],
        keys: dict[int, int],
        paths: list[list[int]],
        wanted: list[tuple[int, int]],
    ) -> None:
        """One packed pass, which also scores the `wanted` tokens after their nodes.

        By node, `queries` has its token, its position and one of the `paths` through it, and `keys` its position.
        """
        self._make_room()
        device, columns = model.device, {node: column for column, node in enumerate(keys)}
        self._written, self._seen = (torch.tensor(list(nodes), device=device) for nodes in (queries, keys))
        tokens, positions, owners = torch.tensor(list(queries.values()), device=device).T.contiguous()
        on_path = torch.zeros(len(paths), len(keys), dtype=torch.bool)
        for owner in {owner for _, _, owner in queries.values()}:
            on_path[owner, [columns[node] for node in paths[owner]]] = True
        distances = positions[:, None] - torch.tensor(list(keys.values()), device=device)
        places = {node: place for place, node in enumerate(queries)}
        read = torch.tensor([places[node] for node, _ in wanted] or [0])
        kept, order = (None, read) if is_spread(model) else read.unique(return_inverse=True)
        with last_layer_at(model, read.unique().to(device)):
            logits = model(
                input_ids=tokens[None],
                position_ids=positions[None],
                attention_mask=attention_masks(model, on_path.to(device)[owners] & (distances >= 0), distances),
                use_cache=True,
                logits_to_keep=1 if not wanted else 0 if kept is None else kept.to(device),
                **{CACHE: self},
            ).logits[0]
        if wanted:
            logprobs = token_logprobs(logits[order], [token for _, token in wanted]).tolist()
            for (node, token), logprob in zip(wanted, logprobs, strict=True):
                self._logprobs[node][token] = logprob

    def _path(self, tokens: Tokens, most: float = torch.inf) -> list[int]:
        """The nodes of these tokens. Missing ones are added, without states, until there are `most` nodes."""
        path = [0]
        for token in tokens:
            if (key := (path[-1], token)) not in self._nodes:
                if len(self._logprobs) >= most:
                    break
                self._nodes[key] = len(self._logprobs)
                self._logprobs.append({})
            path.append(self._nodes[key])
        return path[1:]

    def _most(self) -> int:
        return 1 + self._budget // max(1, sum(states[:, 0].nbytes for states in self.states))

    def _trim(self) -> None:
        """A node comes after its parent, so what is left is a tree."""
        del self._logprobs[self._most() :]
        while len(self._nodes) >= len(self._logprobs):
            self._nodes.popitem()

    def _make_room(self) -> None:
        if self.states and (needed := len(self._logprobs)) > self.states[0].size(1):
            size = max(needed, min(2 * needed, self._most()))
            for place, states in enumerate(self.states):  # one by one, so that no second cache is held
                self.states[place] = states.new_empty(len(states), size, states.size(2))
                self.states[place][:, : states.size(1)] = states
