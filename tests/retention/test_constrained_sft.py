import pytest
import torch
from peft import PromptTuningConfig, get_peft_model
from transformers import Trainer

from hfplugins import ConstrainedSFTCallback, UsageError
from tests import tiny
from tests.training import logged, trained, trainer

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


def test_labels_that_cover_the_prompt_get_a_warning(tmp_path, caplog):
    rows = [row | {"labels": row["input_ids"]} for row in tiny.token_rows(4)]
    trainer(tmp_path, ConstrainedSFTCallback()).train()
    assert "first tokens of the prompt" not in caplog.text
    trainer(tmp_path, ConstrainedSFTCallback(), rows=rows).train()
    assert caplog.text.count("first tokens of the prompt") == 1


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
