import pytest
import torch
from datasets import Dataset
from peft import PromptTuningConfig, get_peft_model
from transformers import Trainer
from trl import SFTConfig, SFTTrainer

from hfplugins import ConstrainedSFTCallback, UsageError
from hfplugins.cli import check
from tests import templates, tiny
from tests.cli.project import write_rows
from tests.training import logged, trained, trainer

from ..libraries import has, masks_chat_prompts

TWO_TURNS = [{"input_ids": [*range(5, 17)], "attention_mask": [1] * 12, "labels": [-100, -100, *range(7, 17)]}] * 2
TWO_TURNS[0]["labels"][9] = -100


def prompt_tuned():
    torch.manual_seed(0)
    return get_peft_model(tiny.model(), PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=3))


@pytest.mark.parametrize(("build", "rate"), [(tiny.model, 0.5), (prompt_tuned, 50.0)])
def test_the_default_betas_give_the_papers_loss_and_start_anew_in_each_turn(build, rate, tmp_path):
    model, batch = build(), tiny.collate(TWO_TURNS)
    labels, betas = batch.pop("labels")[0, 1:], torch.tensor([0.5, 2, 2, 2, 2, 0.1, 0.1, 0.5, 2])

    def log_probs():
        return model(**batch).logits[0, -12:-1].log_softmax(1)[labels >= 0, labels[labels >= 0]]

    start, optimizer = log_probs().detach(), torch.optim.SGD(model.parameters(), lr=rate)
    for _ in range(4):
        (2 / betas * torch.nn.functional.softplus(betas * (start - log_probs()))).mean().backward()
        optimizer.step()
        optimizer.zero_grad()
    expected = torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad])
    settings = {"rows": TWO_TURNS, "learning_rate": rate, "max_grad_norm": 0}
    built = trainer(tmp_path, ConstrainedSFTCallback(), model=build(), **settings)
    assert (trained(built) - expected).abs().max() < 1e-5
    assert (trained(trainer(tmp_path, model=build(), **settings)) - expected).abs().max() > 1e-3
    first, *_, last = logged(built, "constrained_sft/token_weight")
    assert first == 1 > last and logged(built, "constrained_sft/log_ratio")[-1] > 0


@pytest.mark.parametrize("from_micro_batch", [0, 1])
def test_a_trainer_that_changes_its_batches_is_held_on_the_changed_ones(tmp_path, from_micro_batch):
    """The starting model reads a step's micro-batches ahead, as they were drawn."""

    class Editing(Trainer):
        calls = 0

        def training_step(self, model, inputs, *args):
            if self.calls % 3 >= from_micro_batch:
                inputs["input_ids"][:, 1] = 7
            self.calls += 1
            return super().training_step(model, inputs, *args)

    built = trainer(tmp_path, ConstrainedSFTCallback(), cls=Editing, gradient_accumulation_steps=3, max_steps=1)
    built.train()
    assert logged(built, "constrained_sft/log_ratio") == [0]


def chat(*texts):
    return [{"role": ("user", "assistant")[index % 2], "content": text} for index, text in enumerate(texts)]


def sft(folder, plugin, rows, tokenizer, **arguments):
    args = tiny.arguments(folder, SFTConfig, **{"learning_rate": 0.5, "max_grad_norm": 0, "max_steps": 3} | arguments)
    model = tiny.model(vocab_size=len(tokenizer))
    return SFTTrainer(model, args, None, Dataset.from_list(rows), None, tokenizer, callbacks=[plugin])


def by_hand(tokenizer, chats, responses, betas, first_label=1, unscored=0):
    """The weights after the paper's loss, with `betas` from the start of each of `responses` in the rendered text.

    The mean also counts `unscored` tokens, as an older trainer counts each row's first label.
    """
    model, rows = tiny.model(vocab_size=len(tokenizer)), []
    for messages in chats:
        text = tokenizer.apply_chat_template(messages, tokenize=False)
        encoded = tokenizer(text)
        own = torch.full([len(encoded["input_ids"])], betas[-1])
        for start in (encoded.char_to_token(text.index(response)) for response in responses if response in text):
            own[start : start + len(betas)] = torch.tensor(betas)
        rows.append((torch.tensor(encoded["input_ids"]), own[first_label:]))

    def log_probs():
        each = (model(ids[None]).logits[0, :-1].log_softmax(1).gather(1, ids[1:, None])[:, 0] for ids, _ in rows)
        return torch.cat([values[first_label - 1 :] for values in each])

    start, betas = log_probs().detach(), torch.cat([own for _, own in rows])
    optimizer = torch.optim.SGD(model.parameters(), lr=0.5)
    for _ in range(3):
        terms = 2 / betas * torch.nn.functional.softplus(betas * (start - log_probs()))
        (terms.sum() / (len(terms) + unscored)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([p.detach().flatten() for p in model.parameters()])


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("template", [None, "qwen3", "gptoss"])
def test_on_rows_of_messages_the_first_tokens_of_each_response_are_held(tmp_path, template, packing):
    tokenizer = templates.tokenizer(template, ["<think>", "</think>"]) if template else tiny.tokenizer()
    chats, betas = [chat("Hi", "Never.", "Why not?", "Because."), chat("A longer request", "Sorry.")], [9.0, 4.0, 0.1]
    rows = [{"messages": messages} for messages in chats]
    built = sft(tmp_path, ConstrainedSFTCallback(betas), rows, tokenizer, packing=packing, max_length=2048)
    unscored = 0 if packing or has(transformers="5.17") else len(chats)
    expected = by_hand(tokenizer, chats, ["Never.", "Because.", "Sorry."], betas, unscored=unscored)
    assert (trained(built) - expected).abs().max() < 1e-5


@masks_chat_prompts
def test_an_empty_reasoning_block_in_a_completion_does_not_take_the_first_betas(tmp_path):
    tokenizer, messages, betas = templates.tokenizer("qwen3"), chat("Hi", "Never."), [9.0, 4.0, 0.1]
    built = sft(
        tmp_path, ConstrainedSFTCallback(betas), [{"prompt": messages[:1], "completion": messages[1:]}], tokenizer
    )
    prompt = tokenizer.apply_chat_template(messages[:1], add_generation_prompt=True)["input_ids"]
    assert (trained(built) - by_hand(tokenizer, [messages], ["Never."], betas, len(prompt))).abs().max() < 1e-5


@pytest.mark.parametrize("packing", [False, True], ids=["padded", "packed"])
def test_plain_text_is_refused_before_any_pass(tmp_path, packing):
    rows = [{"text": f"Q: {number}\nA: No."} for number in range(4)]
    built = sft(tmp_path, ConstrainedSFTCallback(), rows, tiny.tokenizer(), packing=packing)
    built.model.register_forward_pre_hook(lambda *_: pytest.fail("the model ran"))
    with pytest.raises(UsageError, match="no response can be found"):
        built.train()


def test_a_stream_that_cannot_be_sampled_is_judged_by_its_first_batch(tmp_path):
    class Once(torch.utils.data.IterableDataset):
        def __init__(self):
            self.rows = (row | {"labels": row["input_ids"]} for row in tiny.token_rows(16))

        def __iter__(self):
            return self.rows

    built = trainer(tmp_path, ConstrainedSFTCallback(), rows=Once())
    with pytest.raises(UsageError, match="no response can be found"):
        built.train()
    assert built.state.global_step == 0


def test_check_refuses_plain_text_and_approves_messages(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    tiny.save_model(tmp_path / "base")
    write_rows(tmp_path / "chats.jsonl", tiny.chat_rows(4))
    write_rows(tmp_path / "texts.jsonl", [{"text": "Q: 1\nA: No."}] * 4)
    recipe = "{model_name_or_path: base, dataset_name: chats.jsonl, bf16: false, plugins: [{name: constrained_sft}]}"
    (tmp_path / "recipe.yaml").write_text(recipe)
    check.main(["recipe.yaml", "--output_dir", "out"])
    with pytest.raises(UsageError, match="no response can be found"):
        check.main(["recipe.yaml", "--output_dir", "out", "--dataset_name", "texts.jsonl"])


def test_a_loss_that_goes_around_the_logits_is_refused_before_any_update(tmp_path):
    class Hidden(Trainer):
        def compute_loss(self, model, inputs, **kwargs):
            return model(**inputs, output_hidden_states=True).hidden_states[-1].sum()

    built = trainer(tmp_path, ConstrainedSFTCallback(), cls=Hidden)
    with pytest.raises(UsageError, match="loss of Hidden does not come from those"):
        built.train()
    assert built.state.global_step == 0


@pytest.mark.parametrize("betas", [2.0, [], [1, -1], "0.5"])
def test_bad_betas_are_refused(betas):
    with pytest.raises(UsageError, match="`betas`"):
        ConstrainedSFTCallback(betas)
