"""The bridge to lm-evaluation-harness, on tasks that are written to a folder."""

import json
import logging
import random
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import pytest
import torch
import yaml

from hfplugins.comparison.harness import Tasks
from hfplugins.comparison.store import Store
from hfplugins.errors import UsageError
from tests import tiny

lm_eval = pytest.importorskip("lm_eval")

OPTIONS = ["ox", "a heron", "the bee"]
ROWS = [{"question": f"{n * 37} {'abcdef'[n % 6] * n}?", "label": n % 3, "word": OPTIONS[n % 3]} for n in range(9)]
CHOICE = {"output_type": "multiple_choice", "doc_to_choice": OPTIONS, "doc_to_target": "label", "num_fewshot": 2}
WRITE = {"doc_to_target": "word", "generation_kwargs": {"until": ["\n"], "max_gen_toks": 24}}
# A random model writes no word of ours, so this task asks for a first character that is ASCII.
ASCII = {**WRITE, "doc_to_target": "yes", "metric": "exact_match"}
ASCII["filter_list"] = [
    {"name": "strict", "filter": [{"function": "take_first"}]},
    {
        "name": "flexible",
        "filter": [
            {"function": "regex", "regex_pattern": "^([ -~])", "fallback": "no"},
            {"function": "map", "mapping_dict": {"no": "no"}, "default_value": "yes"},
            {"function": "take_first"},
        ],
    },
]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    folder = tmp_path_factory.mktemp("data")
    (folder / "rows.jsonl").write_text("\n".join(map(json.dumps, ROWS)))
    return {"data_files": {"test": str(folder / "rows.jsonl")}, "cache_dir": str(folder)}


@pytest.fixture
def task(tmp_path, data, monkeypatch):
    """Writes a task's file and returns its path."""
    monkeypatch.setattr("datasets.config.HF_UPDATE_DOWNLOAD_COUNTS", False)

    def write(name, metric="acc", scoring=None, **config):
        source = {"dataset_path": "json", "dataset_kwargs": data, "test_split": "test", "fewshot_split": "test"}
        config = {"task": name, **source, "doc_to_text": "question", "metric_list": [{"metric": metric}], **config}
        text = yaml.safe_dump(config)
        if scoring:
            (tmp_path / f"{name}.py").write_text(f"def score(doc, results):\n    return {scoring}")
            text += f"process_results: !function {name}.score"
        (tmp_path / f"{name}.yaml").write_text(text)
        return str(tmp_path / f"{name}.yaml")

    return write


def run(tasks, model=None, tokenizer=None, chat=True):
    with TemporaryDirectory() as folder:
        store = Store(Path(folder, "answers.jsonl"))
        return tasks.run(model or tiny.model(), tokenizer or tiny.tokenizer(), store, chat=chat, batch_size=4)


def reciting(text, tokenizer):
    """A model that writes `text` after any prompt, and the prompts that it was given."""
    model, tokens, prompts, left = tiny.model(), [*tokenizer.encode(text), tiny.EOS], [], []

    def steer(module, args, kwargs, output):
        if kwargs["input_ids"].shape[1] > 1:
            prompts.extend(tokenizer.batch_decode(kwargs["input_ids"]))
            left[:] = tokens
        output.logits[:, -1, left.pop(0)] += 100

    model.register_forward_hook(steer, with_kwargs=True)
    return model, prompts


@pytest.mark.parametrize(("chat", "lora"), [(False, False), (True, True)])
def test_scores_are_those_of_the_harness(task, chat, lora):
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    paths = [task("pick", "acc_norm", **CHOICE), task("write", **ASCII, num_fewshot=1)]
    model = tiny.model(lora=lora, initializer_range=0.5)
    ours = run(Tasks(paths, None), model, chat=chat)
    lm, tasks = HFLM(model, tokenizer=tiny.tokenizer(), batch_size=4), ["pick", "write"]
    manager = TaskManager(include_path=str(Path(paths[0]).parent), include_defaults=False)
    theirs = lm_eval.simple_evaluate(lm, tasks=tasks, task_manager=manager, apply_chat_template=chat, bootstrap_iters=0)

    keys = {"pick (acc_norm)": "acc_norm,none", "write (exact_match, flexible)": "exact_match,flexible"}
    assert list(ours) == list(keys)
    for key, metric in keys.items():
        scores = [sample.score for sample in ours[key].values()]
        assert 0 < sum(scores) / len(ROWS) == pytest.approx(theirs["results"][key.split()[0]][metric]) != 1
    written = [sample["resps"][0][0] for sample in theirs["samples"]["write"] if sample["filter"] == "flexible"]
    assert [sample.answer for sample in ours["write (exact_match, flexible)"].values()] == written


@pytest.mark.parametrize("metric", ["acc", "acc_norm", "acc_bytes", "acc_mutual_info"])
def test_a_sample_shows_the_question_and_the_option_that_was_scored(task, metric):
    samples = run(Tasks([task("pick", metric, **CHOICE)], None))[f"pick ({metric})"]
    for row, sample in zip(ROWS, samples.values(), strict=True):
        assert sample == (row["question"], sample.answer, sample.answer == row["word"])


def test_two_runs_see_the_same_documents_and_examples(task):
    tasks, tokenizer = Tasks([task("write", "exact_match", **WRITE, num_fewshot=3)], 5), tiny.tokenizer()
    (base, base_prompts), (tuned, tuned_prompts) = reciting("ox", tokenizer), reciting("a heron", tokenizer)
    [before], [after] = run(tasks, base).values(), run(tasks, tuned).values()
    assert base_prompts == tuned_prompts
    assert [prompt.count("<user>") for prompt in base_prompts] == [4] * 5
    assert [(before[i].score, after[i].score) for i in before] == [(1, 0), (0, 1), (0, 0), (1, 0), (0, 1)]


def test_the_model_tokenizer_and_random_state_are_left_alone(task):
    model, tokenizer = tiny.model(tie_word_embeddings=True).train(), tiny.tokenizer()
    head = model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    tokenizer.pad_token = None
    states = random.getstate(), torch.get_rng_state().tolist()
    run(Tasks([task("write", "exact_match", **WRITE)], 2), model, tokenizer)
    assert model.training and model.lm_head.weight is head and "tie_weights" not in vars(model)
    assert tokenizer.pad_token is None
    assert (random.getstate(), torch.get_rng_state().tolist()) == states
    assert not logging.getLogger("lm_eval.models.huggingface").disabled


@pytest.mark.parametrize("given", ["", "both.yaml"])
def test_a_group_is_pooled_and_its_members_are_not_repeated(task, tmp_path, given):
    paths = [task("one", **CHOICE), task("two", **CHOICE, doc_to_text="Q: {{question}}")]
    task("other", **CHOICE)
    (tmp_path / "both.yaml").write_text("group: both\ntask: [one, {task: two, description: ''}]")
    results, apart = run(Tasks([str(tmp_path / given)], 3)), run(Tasks(paths, 3))
    assert list(results) == (["both (acc)"] if given else ["both (acc)", "other (acc)"])
    assert results["both (acc)"] == dict(enumerate([*apart["one (acc)"].values(), *apart["two (acc)"].values()]))


def test_the_first_usable_metric_is_taken_and_flipped_if_lower_is_better(task):
    metrics = [{"metric": name, "aggregation": "mean", "higher_is_better": False} for name in ("size", "error")]
    path = task("own", **WRITE, metric_list=metrics, scoring="{'size': len(results[0]), 'error': 0.25}")
    assert run(Tasks([path], 1))["own (1 - error)"][0].score == 0.75


@pytest.mark.parametrize(
    ("ending", "text", "rendered", "answer"),
    [
        ("{{ '<think></think>' if enable_thinking is false }}", "ox", "<think></think>", "ox"),
        ("{{ '<think>\\n' }}", "ox", "<think>\n\n</think>\n\n", "ox"),
        ("{# <think> #}", "<think>\n</think>\nox\nx", "<assistant>", "ox"),
        ("{# <think> #}", "<think>ox", "<assistant>", ""),
    ],
)
def test_reasoning_is_switched_off_or_removed(task, ending, text, rendered, answer):
    tokenizer = tiny.tokenizer()
    tokenizer.chat_template += ending
    model, prompts = reciting(text, tokenizer)
    [samples] = run(Tasks([task("write", "exact_match", **WRITE)], 1), model, tokenizer).values()
    assert prompts[0].endswith(rendered)
    assert samples[0] == (ROWS[0]["question"], answer, answer == "ox")


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({**WRITE, "metric": "bleu"}, "no per-sample metric between 0 and 1, only `bleu`"),
        ({**WRITE, "output_type": "loglikelihood", "metric": "perplexity"}, "only `perplexity`"),
        ({**WRITE, "output_type": "loglikelihood_rolling", "metric": "bits_per_byte"}, "only `bits_per_byte`"),
        ({**CHOICE, "dataset_kwargs": {"data_files": "absent.jsonl"}}, "Cannot use the task .*absent.jsonl"),
        ({**CHOICE, "doc_to_text": "{{query}}"}, "Cannot use the task .*'query' is undefined"),
        ({**CHOICE, "doc_to_image": "word"}, "images or audio"),
        ({**CHOICE, "unsafe_code": True, "scoring": "not valid python"}, "runs code that the model writes"),
    ],
)
def test_a_task_that_cannot_be_compared_is_refused(task, config, message):
    with pytest.raises(UsageError, match=message):
        Tasks([task("bad", **config)], None)


@pytest.mark.parametrize(
    ("text", "given", "message"),
    [
        (None, "bad.yaml", "Cannot read the task file .*No such file"),
        (None, "", "Found no task in"),
        ("", "bad.yaml", "Cannot read the task file .*Expected YAML dict"),
        ("task: [", "", "Cannot read the task file .*bad.yaml"),
        ("name: bad", "bad.yaml", "`task` or `group` key"),
        ("group: bad\ntask: []", "bad.yaml", "no subtasks"),
    ],
)
def test_a_bad_file_is_named(tmp_path, text, given, message):
    if text is not None:
        (tmp_path / "bad.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        Tasks([str(tmp_path / given)], None)


def test_two_tasks_of_one_name_are_refused(task, tmp_path):
    task("copy", **CHOICE, task="pick")
    task("pick", **CHOICE)
    with pytest.raises(UsageError, match="Several of the given tasks are named `pick`"):
        Tasks([str(tmp_path)], None)


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(UsageError, match=r"no task `helaswag`\. Did you mean `hellaswag`"):
        Tasks(["helaswag"], None)


def test_a_missing_harness_says_how_to_install_it(monkeypatch):
    monkeypatch.setitem(sys.modules, "lm_eval", None)
    with pytest.raises(UsageError, match=r"pip install 'hfplugins\[harness\]'"):
        Tasks(["mmlu"], None)


def test_what_only_a_run_reveals_is_explained(task):
    with pytest.raises(UsageError, match=r"cannot run these tasks.*maximum sequence length"):
        run(Tasks([task("write", "exact_match", **WRITE)], 1), tiny.model(max_position_embeddings=16))
    with pytest.raises(UsageError, match="`acc` of `own` must be between 0 and 1; a sample got 2"):
        run(Tasks([task("own", **CHOICE, scoring="{'acc': 2 * doc['question'].startswith('296')}")], None))
