"""Tasks of lm-evaluation-harness, scored sample by sample so that two models can be paired."""

import copy
import io
from collections.abc import Iterator, Sequence
from contextlib import redirect_stderr
from importlib.util import find_spec
from itertools import groupby
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from ..compat import load_tasks, read_task_file, task_config
from ..distributed import ranks
from ..distributed.measuring import isolated_eval
from ..errors import UsageError, check_count
from ..isolation import Patches, seeded_rng
from ..lm.batching import batched
from ..lm.reasoning import ReplyReader, closing_of, may_reason, reasoning_off
from ..messages import explained, listed, suggest
from .store import Done, Store, digest

_SEED = 1234  # the harness's own, so that the few-shot examples are those of `lm_eval`
_ROUND = 512  # requests
_TRIED = 4  # documents on which a task is tried without a model

Document = list[Any]  # the harness's requests for one document, which also hold the responses


class Sample(NamedTuple):
    """One model's result on one document."""

    prompt: str  # without the chat template or few-shot examples
    answer: str  # the generated text, or the chosen option
    score: float  # from 0 to 1, and 1 is good


class Tasks:
    """Tasks, groups or tags of the harness, or YAML files or folders of them. `limit` counts documents per subtask."""

    def __init__(self, names: Sequence[str], limit: int | None) -> None:
        if find_spec("lm_eval") is None:
            raise UsageError("Tasks need lm-evaluation-harness. Run `pip install 'hfplugins[harness]'`.")
        self._limit = None if limit is None else check_count("task_limit", limit)
        self._leaves = list(_load(names))
        self.is_public = not any(map(_read, names))  # all are the harness's own
        known = [(leaf.key, leaf.name) for leaf in self._leaves]
        if twice := sorted({name for key, name in known if known.count((key, name)) > 1}):
            raise UsageError(f"Several of the given tasks are named {listed(twice)}. Drop or rename one.")

    def run(
        self, model: Any, tokenizer: Any, store: Store, *, chat: bool, batch_size: int
    ) -> dict[str, dict[int, Sample]]:
        """The samples of each "task (metric)". A number is the same document in every call and on every rank."""
        unfit = explained("The model cannot run these tasks", AssertionError)  # such as too short a context
        with isolated_eval(model, _SEED), unfit:
            with ranks.failing_together():
                lm = _wrap(model, tokenizer, chat, batch_size)
                template = lm.apply_chat_template if chat else None
                # Every rank builds all the prompts, as the few-shot examples depend on the draws before them.
                work = [(leaf, doc) for leaf in self._leaves for doc in _documents(leaf.task, self._limit, template)]
            _respond(lm, [request for _, document in work for request in document], store)
        results: dict[str, dict[int, Sample]] = {}
        with ranks.failing_together(), seeded_rng(_SEED):
            for leaf in self._leaves:
                leaf.task.apply_filters()
            for leaf, document in work:
                samples = results.setdefault(leaf.key, {})
                samples[len(samples)] = leaf.sample(document)
        return results


class _Leaf:
    """A task without subtasks, and the metric and filter that score it. Leaves with one `key` are pooled."""

    def __init__(self, task: Any, pool: str) -> None:
        self.task, self.name = task, task.task_name
        if getattr(task, "MULTIMODAL", False):
            raise UsageError("it needs images or audio, and only text is supported.")
        scores: list[dict[str, Any]] = []
        # Only its values tell what a metric is, so score made-up responses: the expected one and a wrong one.
        for text_of in (task.doc_to_target, task.doc_to_text):
            documents = _documents(task, _TRIED, None)
            for request in task.instances:
                generates = request.request_type == "generate_until"
                response = str(text_of(request.doc)) if generates else (-1.0 - request.idx, False)
                request.resps = [-1.0 if request.request_type.endswith("rolling") else response] * request.repeats
            task.apply_filters()
            filters = list(task.instances[0].filtered_resps)
            self.filter = next((name for name in filters if "flexible" in name), filters[0])
            scores += map(self._scores, documents)
        metrics = list(dict.fromkeys([*task.aggregation(), *scores[0]]))
        usable = [name for name in metrics if all(_is_share(score.get(name)) for score in scores)]
        if not usable:
            raise UsageError(f"`{self.name}` has no per-sample metric between 0 and 1, only {listed(metrics)}.")
        self.metric = usable[0]
        self.flipped = task.higher_is_better().get(self.metric) is False
        self.key = f"{pool} ({'1 - ' * self.flipped}{self.metric}{f', {self.filter}' * (len(filters) > 1)})"

    def sample(self, document: Document) -> Sample:
        task, doc, responses = self.task, document[0].doc, [request.resps[0] for request in document]
        score = self._scores(document).get(self.metric)
        if not _is_share(score):
            raise UsageError(f"`{self.metric}` of `{self.name}` must be between 0 and 1; a sample got {score!r}.")
        prompt, answer = str(task.doc_to_text(doc)), responses[0]
        if task.OUTPUT_TYPE == "multiple_choice":
            options = task.doc_to_choice(doc)
            ranked = np.array([likelihood for likelihood, _ in responses])
            if self.metric == "acc_mutual_info":
                ranked = ranked[: len(options)] - ranked[len(options) :]
            sizes = {"acc_norm": len, "acc_bytes": lambda text: len(text.encode())}.get(self.metric, lambda _: 1)
            answer = options[np.argmax(ranked[: len(options)] / [sizes(option) for option in options])]
            if getattr(task, "multiple_input", 0):  # the options come first and share their ending
                prompt = f"[{' | '.join(options)}] {task.doc_to_target(doc)}"
        elif document[0].request_type == "loglikelihood":
            answer = document[0].args[1] if answer[1] else "(another continuation)"
        return Sample(prompt, str(answer), 1 - float(score) if self.flipped else float(score))

    def _scores(self, document: Document) -> Any:
        return self.task.process_results(document[0].doc, [part.filtered_resps[self.filter] for part in document])


def _is_share(value: Any) -> bool:
    return isinstance(value, Real | np.bool_) and 0 <= float(value) <= 1 + 1e-6  # sums of probabilities round up


def _load(names: Sequence[str]) -> Iterator[_Leaf]:
    from lm_eval.tasks import TaskManager

    files = {name: _read(name) for name in names}
    configs = {path: config for found in files.values() for path, config in found.items()}
    folders = sorted({path.parent for path, config in configs.items() if "group" in config})  # hold their members
    manager = TaskManager(include_path=list(folders), include_defaults=False)
    wanted = [*configs.values(), *(name for name in names if not files[name])]
    if any(isinstance(part, str) for item in wanted for part in _parts(item, manager.task_index)):
        manager = TaskManager(include_path=list(folders))  # slow: it reads thousands of files
    for name, found in files.items():
        items: dict[str, Any] = {config.get("group", str(path)): config for path, config in found.items()}
        members = [part for config in items.values() for part in _parts(config, manager.task_index)[1:]]
        for spec, item in (items or {name: name}).items():
            # Checked before loading, as some of these tasks already run code when they are imported.
            for part in _parts(item, manager.task_index):
                if isinstance(part, str):
                    raise UsageError(f"There is no task `{part}`.{suggest(part, manager.all_tasks)}")
                if part.get("unsafe_code"):
                    raise UsageError(f"`{name}` runs code that the model writes (`unsafe_code`), which is refused.")
            if item not in members:
                yield from _leaves(manager, spec)


def _leaves(manager: Any, spec: str) -> list[_Leaf]:
    with explained(f"Cannot use the task `{spec}`", Exception), seeded_rng(_SEED):  # a task may raise anything
        tasks, is_group = load_tasks(manager, spec)
        if any(getattr(task, "UNSAFE_CODE", False) for task in tasks.values()):
            raise UsageError("it runs code that the model writes (`unsafe_code`), which is refused.")
        if not tasks:
            raise UsageError("it has no subtasks.")
        return [_Leaf(task, spec if is_group else name) for name, task in tasks.items()]


def _read(name: str) -> dict[Path, dict[str, Any]]:
    """The tasks and groups in a file or folder. Empty if `name` is not a path."""
    path = Path(name).expanduser()
    is_file = path.suffix in (".yaml", ".yml")
    files = [path] if is_file else sorted(path.glob("**/*.yaml"))
    if not files and path.name == name:  # a folder of results may well be named after a task
        return {}
    found = {}
    for file in files:
        with explained(f"Cannot read the task file {file}", Exception):  # the harness would skip it in silence
            config = read_task_file(file)
        if "task" in config or "group" in config:
            found[file.resolve()] = config
    if not found:
        raise UsageError(f"Found no task in {name}. A task is a YAML file with a `task` or `group` key.")
    return found


def _parts(item: Any, index: dict[str, Any]) -> list[Any]:
    """The config of a task, group or tag, and those of all that it holds. An unknown name stays a string."""
    if not isinstance(item, dict):
        entry = index.get(item)
        return [str(item)] if entry is None else _parts(task_config(entry), index)
    members = item["task"] if isinstance(item.get("task"), list) else []
    # A member with settings but no data of its own refers to a task or group by name.
    referring = [member for member in members if isinstance(member, dict) and "dataset_path" not in member | item]
    named = [name for member in referring if isinstance(name := member.get("task", member.get("group")), str)]
    return [item, *(part for member in [*members, *named] for part in _parts(member, index))]


def _documents(task: Any, limit: int | None, template: Any) -> list[Document]:
    """New requests, for the same documents and few-shot examples every time."""
    task.set_fewshot_seed(_SEED)
    chat = template is not None
    with seeded_rng(_SEED), redirect_stderr(io.StringIO()):  # a progress bar that has no switch
        task.build_all_requests(
            limit=limit, apply_chat_template=chat, fewshot_as_multiturn=chat, chat_template=template
        )
    return [list(requests) for _, requests in groupby(task.instances, lambda request: request.doc_id)]


def _wrap(model: Any, tokenizer: Any, chat: bool, batch_size: int) -> Any:
    """The harness's view of a model, with reasoning off and removed from the answers."""
    from lm_eval.models.huggingface import HFLM, eval_logger

    class Answering(HFLM):
        def apply_chat_template(self, *args: Any, **kwargs: Any) -> str:
            prompt = super().apply_chat_template(*args, **kwargs)
            return prompt + closing_of(prompt)

        def _model_generate(self, context: Any, stop: list[str], **kwargs: Any) -> Any:
            # A stop string must not end the reasoning. The harness still cuts the answer at it.
            reasons = chat and may_reason(tokenizer, tokenizer.decode(context[0]))
            return super()._model_generate(context, stop=[] if reasons else stop, **kwargs)

        def tok_decode(self, tokens: Any, skip_special_tokens: bool = True) -> str:
            if not skip_special_tokens:
                return super().tok_decode(tokens, skip_special_tokens)
            reader = ReplyReader(tokenizer)
            for token in tokens:
                reader.read(token)
            return reader.reply(len(tokens)).answer or ""

    with Patches() as patches:
        patches.set(eval_logger, "disabled", True)  # it warns about any model that is already loaded
        patches.set(model, "tie_weights", lambda: None)  # would overwrite a head that was trained apart
        lm = Answering(model, tokenizer=copy.deepcopy(tokenizer), batch_size=batch_size)
    lm.chat_template_args = reasoning_off(tokenizer) if chat else {}  # an older constructor drops this argument
    return lm


def _respond(lm: Any, requests: list[Any], store: Store) -> None:
    """In rounds, each of which is kept as it ends. The model's own settings for generation apply, and so are a key."""
    settings = lm.model.generation_config.to_diff_dict()
    for kind in sorted({request.request_type for request in requests}):
        own = [(request, n) for request in requests if request.request_type == kind for n in range(request.repeats)]
        inputs = [(kind, request.args, n, settings) for request, n in own]
        asked = {digest(each): request for each, (request, _) in zip(inputs, own, strict=True)}

        def compute(new: list[Any], done: Done, kind: str = kind, asked: dict[str, Any] = asked) -> None:
            for places in batched(range(len(new)), _ROUND):
                responses = getattr(lm, kind)([asked[digest(new[place])] for place in places], disable_tqdm=True)
                for place, response in zip(places, responses, strict=True):
                    done(place, response)

        for (request, _), response in zip(own, store.values(inputs, compute, "Running the tasks"), strict=True):
            request.resps.append(response)
