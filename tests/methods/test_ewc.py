import pytest
import torch
from transformers import Trainer, TrainerCallback

from hfplugins import EWCCallback, LisaCallback
from hfplugins.errors import UsageError

from .. import tiny
from ..training import logged, trained, trainer, weights

ROWS = tiny.token_rows(7, seed=1)


def squares(model, groups):
    parameters = [p for p in model.parameters() if p.requires_grad]
    gradients = [torch.autograd.grad(model(**tiny.collate(rows)).loss, parameters) for rows in groups]
    return sum(torch.cat([g.flatten() for g in gradient]).square() for gradient in gradients)


@pytest.mark.parametrize("lora", [False, True])
@pytest.mark.parametrize(
    ("options", "groups", "divisor"),
    [
        ({}, [[row] for row in ROWS], 7),
        ({"max_examples": 3}, [[row] for row in ROWS[:3]], 3),
        ({"estimator": "batch_sum"}, [ROWS[:3], ROWS[3:6], ROWS[6:]], 1),
    ],
)
def test_the_logged_penalty_and_its_gradient_follow_the_formula(tmp_path, lora, options, groups, divisor):
    fisher = squares(tiny.model(lora=lora), groups) / divisor
    stock = trainer(tmp_path, model=tiny.model(lora=lora), max_steps=1)
    start = weights(stock)
    moved = trained(stock) - start  # the first step is the stock one, since it starts at the anchor

    plugin = EWCCallback(ROWS, strength=50, **options)
    built = trainer(tmp_path, plugin, model=tiny.model(lora=lora), max_steps=2, per_device_eval_batch_size=3)
    built.train()
    assert logged(built, "ewc/penalty") == pytest.approx([0, 50 * float(fisher @ moved**2)], rel=1e-4)
    assert logged(built, "ewc/penalty_gradient_norm") == pytest.approx([0, 100 * float((fisher * moved).norm())], 1e-4)
    assert logged(built, "ewc/task_gradient_norm")[:1] == pytest.approx(logged(stock, "grad_norm"), rel=1e-5)


def test_how_often_it_logs_changes_neither_the_weights_nor_a_logged_step(tmp_path):
    often, seldom = (trainer(tmp_path, EWCCallback(ROWS, strength=50), logging_steps=every) for every in (1, 2))
    assert torch.equal(trained(often), trained(seldom))
    for key in ("ewc/penalty", "ewc/penalty_gradient_norm", "ewc/task_gradient_norm"):
        assert logged(seldom, key) == logged(often, key)[1::2]


def test_it_logs_at_the_end_of_an_epoch_too(tmp_path):
    built = trainer(
        tmp_path, EWCCallback(ROWS, strength=50), logging_strategy="epoch", max_steps=-1, num_train_epochs=2
    )
    built.train()
    assert len(penalties := logged(built, "ewc/penalty")) == 2 and min(penalties) > 0


def test_it_follows_a_callback_that_asks_for_lines_of_its_own(tmp_path):
    class Asking(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_log = True

    asked, usual = (
        trainer(tmp_path, EWCCallback(ROWS, strength=50), *more, logging_steps=every)
        for more, every in (([Asking()], 500), ([], 1))
    )
    asked.train(), usual.train()
    assert logged(asked, "ewc/penalty") == logged(usual, "ewc/penalty")[1:]


def test_the_task_gradient_is_without_the_pull_of_an_earlier_plugin(tmp_path):
    norms = []
    for order in (1, -1):
        plugins = [LisaCallback(None, rho=5, alignment_steps=0, finetune_steps=1), EWCCallback(ROWS, strength=50)]
        (built := trainer(tmp_path, *plugins[::order])).train()
        norms.append(logged(built, "ewc/task_gradient_norm"))
    assert norms[0] == pytest.approx(norms[1], rel=1e-5)


def test_target_modules_limit_the_penalty(tmp_path):
    def changed(*plugins):
        built = trainer(tmp_path, *plugins, max_steps=2, max_grad_norm=0)
        built.train()
        return dict(built.model.named_parameters())

    stock, held = changed(), changed(EWCCallback(ROWS, strength=100, target_modules=["mlp"]))
    assert {name for name in stock if not torch.equal(stock[name], held[name])} == {n for n in stock if ".mlp." in n}


def fresh_adapter():
    model = tiny.with_lora(tiny.model(), target_modules=["q_proj"])
    for name, parameter in model.named_parameters():
        if "lora_B" in name:
            parameter.data.zero_()
    return model


def test_the_zeros_of_a_fresh_adapter_are_reported(tmp_path, caplog):
    trainer(tmp_path, EWCCallback(ROWS, strength=1), model=fresh_adapter(), max_steps=1).train()
    assert "50.0% of the Fisher values are 0" in caplog.text


@pytest.mark.parametrize(
    ("targets", "message"), [(["lora_A"], "Every Fisher value is 0"), (["mlp"], "selects no trainable weight")]
)
def test_targets_that_would_hold_nothing_are_refused(tmp_path, targets, message):
    with pytest.raises(UsageError, match=message):
        trainer(tmp_path, EWCCallback(ROWS, strength=1, target_modules=targets), model=fresh_adapter()).train()


def test_gradients_that_are_not_finite_are_refused(tmp_path):
    class Overflowing(Trainer):
        def compute_loss(self, *args, **kwargs):
            return super().compute_loss(*args, **kwargs) * float("inf")

    with pytest.raises(UsageError, match="not finite"):
        trainer(tmp_path, EWCCallback(ROWS, strength=1), cls=Overflowing).train()


def test_a_resume_does_not_estimate_again_and_refuses_another_estimator(tmp_path, caplog):
    settings = {"save_strategy": "steps", "save_steps": 2}
    trainer(tmp_path, EWCCallback(ROWS, strength=1), **settings).train()
    checkpoint = str(tmp_path / "checkpoint-2")
    trainer(tmp_path, EWCCallback(ROWS, strength=1), **settings).train(checkpoint)
    assert caplog.text.count("estimated on 7 rows") == caplog.text.count("going on with the Fisher values") == 1
    with pytest.raises(UsageError, match="estimator='example'"):
        trainer(tmp_path, EWCCallback(ROWS, strength=1, estimator="batch_sum"), **settings).train(checkpoint)


def test_a_second_train_with_other_rows_estimates_on_them_at_the_first_weights(tmp_path):
    others, plugin = tiny.token_rows(5, seed=2), EWCCallback(ROWS, strength=50)
    built = trainer(tmp_path, plugin, max_steps=1)
    start = weights(built)
    moved = trained(built) - start
    plugin.fisher_dataset = others
    built.train()
    fisher = squares(tiny.model(), [[row] for row in others]) / 5
    assert logged(built, "ewc/penalty") == pytest.approx([50 * float(fisher @ moved**2)], rel=1e-4)
