"""Plugins under PPO."""

import pytest
import torch

from hfplugins import AnchorCallback, Plugin, UsageError
from tests import tiny
from tests.prompt_search import kit as search_kit
from tests.test_anchor import exact, scripted

from . import kit


def logged(built, key):
    return [line[key] for line in built.state.log_history if key in line]


def log_probability(model):
    logits = model(**{name: each.to(tiny.DEVICE) for name, each in tiny.collate(tiny.token_rows(4)).items()})[0]
    return logits.log_softmax(-1)[..., 7].mean()


@pytest.mark.parametrize("lora", [False, True])
def test_the_kl_is_measured_from_the_anchor(lora):
    anchor = AnchorCallback(scripted(0, 0, 1, 1, 0, 1, 1), every=1, update_reference=True)
    built = kit.looping(kit.policy(lora=lora), callbacks=[anchor])
    built.train()
    assert [abs(kl) < 1e-6 for kl in logged(built, "objective/kl")] == [True, False, True, False, True, False]


def test_a_rollback_in_ones_own_loop_restores_the_value_head_too_and_resets_adam():
    built = kit.trainer(callbacks=[AnchorCallback(scripted(0, -1), every=2)])
    assert torch.equal(kit.stepped(built), kit.weights(kit.policy()))
    assert not any(value.any() for state in built.optimizer.state.values() for value in state.values())


def test_repeated_rollbacks_lower_the_rate_until_training_ends():
    def moved(**options):
        anchor = AnchorCallback(exact(0, -1, -1, 1), every=1, **options)
        built = kit.looping(callbacks=[anchor], sgd=True, max_steps=3, ppo_epochs=1, mini_batch_size=kit.BATCH)
        built.train()
        assert "step" not in vars(built.optimizer) and built.optimizer.param_groups[0]["lr"] == 0.05
        return kit.weights(built.model) - kit.weights(kit.policy())

    whole = moved(backoff=1)
    assert whole.abs().max() > 1e-3
    torch.testing.assert_close(moved(backoff=0.1), 0.1 * whole, atol=1e-6, rtol=0)


def test_watching_leaves_the_samples_and_weights_as_they_were():
    anchor = AnchorCallback(lambda model: torch.rand(()), every=1, rollback=False, rescore=True)
    (watched := kit.looping(callbacks=[anchor])).train()
    (plain := kit.looping()).train()
    assert torch.equal(kit.weights(watched.model), kit.weights(plain.model))


@pytest.mark.parametrize("lora", [False, True])
def test_a_run_with_a_moving_reference_resumes_exactly(tmp_path, lora):
    def build(folder):
        def score(model):
            return built.state.global_step * (-1) ** built.state.global_step + log_probability(model)

        anchor = AnchorCallback(score, every=1, update_reference=True)
        settings = {"output_dir": str(folder), "save_steps": 1, "max_steps": 8}
        return (built := kit.looping(kit.policy(lora=lora), callbacks=[anchor], **settings))

    unbroken = build(tmp_path)
    unbroken.train()
    assert min(logged(unbroken, f"anchor/{outcome}")[-1] for outcome in ("promotions", "rollbacks")) > 0
    resumed = build(tmp_path / "again")
    resumed.train(tmp_path / "checkpoint-5")
    assert torch.equal(kit.weights(resumed.model), kit.weights(unbroken.model))
    assert logged(resumed, "objective/kl") == logged(unbroken, "objective/kl")


def test_a_lowered_rate_resumes_exactly(tmp_path):
    def build(folder, *scores):
        return kit.looping(callbacks=[AnchorCallback(scripted(*scores), every=1)], output_dir=str(folder), save_steps=3)

    (unbroken := build(tmp_path, 0, 1, 0, 0, 1, 0, 1, 2, 3)).train()
    (resumed := build(tmp_path / "again", 0, 1, 2, 3)).train(tmp_path / "checkpoint-3")
    assert logged(resumed, "anchor/lr_scale")[-1] == logged(unbroken, "anchor/lr_scale")[-1] == pytest.approx(0.01)
    assert torch.equal(kit.weights(resumed.model), kit.weights(unbroken.model))


def test_stableprompt_keeps_the_papers_rule_and_its_rate():
    built = search_kit.trainer(max_steps=3, min_prompt_chars=999)  # so every step is rolled back
    built.train()
    assert search_kit.logged(built, "anchor/rollbacks") == [1, 2, 3]
    assert not search_kit.logged(built, "anchor/lr_scale")


@pytest.mark.parametrize(
    ("options", "message"), [({"metric": "loss", "every": 1}, "no evaluation"), ({"score_fn": len}, "Set `every`")]
)
def test_an_anchor_that_needs_an_evaluation_is_refused_before_any_update(options, message):
    built = kit.trainer(callbacks=[AnchorCallback(**options)])
    with pytest.raises(UsageError, match=message):
        kit.stepped(built)
    assert torch.equal(kit.weights(built.model), kit.weights(kit.policy()))


def test_a_plugin_that_asks_for_side_data_is_told_that_ppo_has_none():
    class Reading(Plugin):
        def setup(self, host):
            assert not hasattr(host, "misspelt")
            host.side_data(tiny.token_rows(2))

    with pytest.raises(UsageError, match=r"reading plugin needs `host\.side_data`, but `PPOTrainer` has no"):
        kit.stepped(kit.trainer(callbacks=[Reading()]))


def test_a_plugin_is_told_how_many_steps_the_final_weights_have_had():
    class Counting(Plugin):
        def after_training(self, host):
            host.log_now(steps=host.step)

    (built := kit.looping(callbacks=[Counting()], max_steps=2)).train()
    assert logged(built, "counting/steps") == [2]


def test_after_a_rollback_a_plugin_is_told_the_step_that_was_kept():
    class Counting(Plugin):
        def after_training(self, host):
            host.log_now(steps=host.step)

    (built := kit.looping(callbacks=[AnchorCallback(scripted(0, 1, 0), every=2), Counting()], max_steps=4)).train()
    assert logged(built, "counting/steps") == [2]


def test_a_state_that_cannot_be_saved_is_refused_before_any_update():
    class Unsaved(Plugin):
        def state_dict(self):
            return {"seen": torch.zeros(1)}

    with pytest.raises(UsageError, match="must hold JSON values"):
        kit.stepped(kit.trainer(callbacks=[Unsaved()]))


def test_a_plugin_cannot_join_a_run_that_has_begun():
    built = kit.trainer()
    kit.stepped(built, 1)
    with pytest.raises(UsageError, match="before the first"):
        built.add_callback(AnchorCallback(log_probability, every=1))
