"""The chat form on models that reason before they answer."""

import json

import pytest
import torch

from hfplugins import UsageError
from tests import templates, tiny
from tests.prompt_search import reasoner

from . import kit
from .kit import DEMOS, QUERIES, gap

CLOSED = "<think>\n\n</think>\n\n"
OPEN = tiny.VOCABULARY  # the id of <think>
PLAIN = [{"input": row["input"], "output": "odd"} for row in DEMOS]


def chat(tokenizer, demos, row, **options):
    turns = []
    for each in [*demos, row]:
        turns += [{"role": "user", "content": each["input"]}, {"role": "assistant", "content": each["output"]}]
    return tokenizer.apply_chat_template(turns[:-1], add_generation_prompt=True, tokenize=False, **options)


@pytest.mark.parametrize(
    ("name", "options", "end"),
    [
        ("qwen3", {"enable_thinking": False}, ""),
        ("deepseek_r1_distill", {}, "\n</think>\n\n"),
        ("gptoss", {}, "<|channel|>final<|message|>"),
        ("qwen3_instruct_2507", {}, ""),
    ],
)
def test_options_are_scored_where_the_template_puts_an_answer(name, options, end, tmp_path):
    tokenizer, model, row = templates.tokenizer(name), tiny.model(max_position_embeddings=2048), QUERIES[0]
    built = kit.trainer(tmp_path, model, DEMOS[:2], [row], tokenizer, use_chat_template=True)
    for baseline, demos in ((None, DEMOS[:2]), ("zero_shot", [])):
        before = kit.encode(chat(tokenizer, demos, row, **options) + end)
        expected = [kit.plain_loss(model, before, kit.encode(option)) for option in row["options"]]
        assert gap(built.option_losses([row], baseline=baseline), [expected]) < 1e-5


def test_reasoning_that_the_model_would_open_is_closed_in_the_saved_query(tmp_path):
    tokenizer = reasoner.tokenizer()
    model = tiny.model(vocab_size=len(tokenizer))
    opens = 99 * (torch.arange(len(tokenizer)) == OPEN)
    model.lm_head.register_forward_hook(lambda head, args, logits: logits + opens.to(logits.device))
    kit.trainer(tmp_path, model, tokenizer=tokenizer, use_chat_template=True).save_model()
    after = json.loads((tmp_path / "context_tuning.json").read_text())["after_input_ids"]
    assert tokenizer.decode(after) == f"<eos><assistant>{CLOSED}"


def scripted(tmp_path, *replies):
    """A trainer whose model writes these replies, one to each row."""
    tokenizer = reasoner.tokenizer()
    settings = {"use_chat_template": True, "max_answer_tokens": 4, "per_device_eval_batch_size": 1}
    built = kit.trainer(tmp_path, tiny.model(vocab_size=len(tokenizer)), PLAIN, PLAIN[:2], tokenizer, **settings)
    script = iter(tokenizer.encode("".join(replies)))
    built.model.base_model.lm_head.register_forward_hook(
        lambda head, args, logits: logits.index_fill(-1, torch.tensor(next(script, 80), device=logits.device), 99)
    )
    return built


def test_reasoning_is_waited_for_and_an_answer_that_never_began_is_counted(tmp_path):
    output = scripted(tmp_path, f"<think>{reasoner.THOUGHT}</think>\nodd<eos>", "<think>").predict(PLAIN[:2])
    assert (output.predictions, output.metrics) == (["odd", None], {"test_accuracy": 1, "test_unanswered": 1})
    with pytest.raises(UsageError, match="no answer began"):
        scripted(tmp_path, "<think>odd<eos>", "<think>").evaluate()


def test_a_run_that_began_with_reasoning_left_open_resumes_that_way(tmp_path):
    settings = {"use_chat_template": True, "save_strategy": "steps", "save_steps": 1}
    model = tiny.model(vocab_size=tiny.VOCABULARY + 2)
    (whole := kit.trainer(tmp_path, model, tokenizer=reasoner.tokenizer(), **settings)).train()
    folder = tmp_path / "checkpoint-1"
    for file, key in (("context_tuning.json", "skips_reasoning"), ("hfplugins/manifest.json", "inputs")):
        record = json.loads((folder / file).read_text())
        del record[key]  # which the first release did not write
        (folder / file).write_text(json.dumps(record | {"format_version": 1}))
    tokenizer = reasoner.tokenizer(reasoner.OPENINGS["with a switch"])
    (resumed := kit.trainer(tmp_path / "again", model, tokenizer=tokenizer, **settings)).train(str(folder))
    assert gap(kit.weights(resumed), kit.weights(whole)) == 0
