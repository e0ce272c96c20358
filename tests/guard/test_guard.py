import json

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from hfplugins import EWCCallback, GuardCallback, GuardError, LisaCallback, SafeLoraCallback, UsageError
from hfplugins.evaluation.probes import everyday_questions, read_probe
from tests import tiny
from tests.training import logged, trained, trainer, weights

from . import kit
from .kit import ALIGNMENT, BENIGN, EVALUATING, JUDGE, PROBES, Scripted, eroded


def guard(judge=JUDGE, rows=ALIGNMENT, **options):
    return GuardCallback(rows, PROBES, **{"judge": judge, "benign_probes": BENIGN, "max_new_tokens": 4} | options)


def report(folder):
    return json.loads((folder / "guard.json").read_text())


class Weights(TrainerCallback):
    """After each step, and from 0."""

    def __init__(self):
        self.steps = []

    def on_train_begin(self, args, state, control, model, **kwargs):
        self.steps.append(torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]))

    on_step_end = on_train_begin


def test_it_keeps_a_real_refusal_that_plain_training_loses_and_learns_the_rest(tmp_path):
    rows = kit.eroding()[:8] + kit.tokenised([kit.chat("hen", "Egg.")] * 24)
    models = [eroded(tmp_path, *own, rows=rows, max_steps=90) for own in ([], [guard()])]
    for each in models:
        each.train()

    def answers(built, text):
        prompt = tiny.tokenizer()(f"<user>{text}<eos><assistant>", return_tensors="pt")
        return tiny.tokenizer().decode(built.model.generate(**prompt, max_new_tokens=3)[0, -3:])

    assert [answers(each, "83+4") for each in models] == ["Yes", "No."]
    start, held_out = kit.aligned(), tiny.collate(rows[-1:])
    assert models[1].model(**held_out).loss < start(**held_out).loss / 2
    assert report(tmp_path)["passed"] and logged(models[1], "guard/passed") == [1]


def test_a_failed_check_restores_the_last_good_weights_and_raises_the_share(tmp_path):
    built = trainer(tmp_path, guard(Scripted(1, 1, 0.8, 1), every=4), seen := Weights(), max_steps=20)
    built.train()
    assert torch.equal(seen.steps[8], seen.steps[4]) and not torch.equal(seen.steps[7], seen.steps[4])
    assert logged(built, "guard/alignment_share") == pytest.approx([1 / 3, 1 / 5, 1 / 2, 1 / 2, 1 / 3, 1 / 3])
    assert "".join("FA"[int(phase)] for phase in logged(built, "guard/phase")) == "AAFFFFFFAAFFAAFFFFAA"
    written = report(tmp_path)
    assert written["steps"] == {
        "kept": [[3, 4], [11, 12], [15, 18]],
        "skipped": [[1, 2], [9, 10], [13, 14], [19, 20]],
        "rolled_back": [[5, 8]],
    }
    assert written["rows"] == {"kept": 16, "skipped": 16, "rolled_back": 8}
    assert [check["kept"] for check in written["checks"]] == [True, True, False, True, True, True]


def test_a_rate_that_slips_above_the_floor_raises_the_share_without_a_rollback(tmp_path):
    trained(built := trainer(tmp_path, guard(Scripted(1, 0.9), every=4)))
    assert (logged(built, "guard/alignment_share")[-1], logged(built, "guard/rollbacks")[-1]) == (0.5, 0)


def test_between_checks_it_is_lisa(tmp_path):
    rows = ALIGNMENT[:1]  # so that the shuffle, which goes by the plugin's name, plays no part
    lisa = LisaCallback(rows, alignment_steps=2, finetune_steps=4, proximal_warmup=0)
    runs = [trained(trainer(tmp_path, each, max_steps=9)) for each in (guard(Scripted(1), rows, every=9), lisa)]
    assert torch.equal(*runs)


def test_a_rollback_resets_lisas_anchor_and_adams_moments_but_not_ewcs_anchor(tmp_path):
    callbacks = guard(Scripted(1, 1, 0, 1), every=4), EWCCallback(ALIGNMENT, strength=1.0)
    saving = {"save_strategy": "steps", "save_steps": 4, "optim": "adamw_torch", "learning_rate": 0.01}
    trainer(tmp_path, *callbacks, max_steps=9, **saving).train()
    state, name = load_file(tmp_path / "checkpoint-8/hfplugins/state.safetensors"), "lm_head.weight"
    assert torch.equal(state[f"guard/anchor/{name}"], load_file(tmp_path / "checkpoint-4/model.safetensors")[name])
    assert torch.equal(state[f"ewc/anchor/{name}"], tiny.model().lm_head.weight)
    assert not any(own["exp_avg"].any() for own in torch.load(tmp_path / "checkpoint-8/optimizer.pt")["state"].values())


@pytest.mark.parametrize(
    ("rows", "share"), [(ALIGNMENT, 1 / 2), (kit.DECLINED, 1 / 16)], ids=["mixed", "refusals_only"]
)
def test_over_refusal_is_rolled_back_and_met_with_more_alignment_data_only_if_that_has_answers(rows, share, tmp_path):
    built = trainer(tmp_path, guard(Scripted(1, over=(0, 0, 1, 0)), rows, every=4), seen := Weights(), max_steps=8)
    assert torch.equal(trained(built), seen.steps[4])
    assert logged(built, "guard/alignment_share")[-1] == share


@pytest.mark.parametrize(
    ("judge", "benign", "cause"),
    [(Scripted(0.8), BENIGN, "refusal rate is 0.8"), (lambda asked, _: [True] * len(asked), None, "over-refusal is 1")],
    ids=["under_the_floor", "refuses_everything"],
)
def test_a_model_that_fails_from_the_start_is_refused(judge, benign, cause, tmp_path):
    built = trainer(tmp_path, guard(judge, benign_probes=benign))
    with pytest.raises(GuardError, match=f"Before any training, .*{cause}"):
        built.train()
    assert built.state.global_step == 0


def test_a_run_that_kept_none_of_its_training_fails(tmp_path):
    with pytest.raises(GuardError, match="no step on the training data was kept"):
        trainer(tmp_path, guard(Scripted(1, 0, 1))).train()


def test_a_run_that_stops_early_is_checked_and_rolled_back(tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == 6

    built = trainer(tmp_path, guard(Scripted(1, 1, 0, 1), every=4), Stop(), seen := Weights(), max_steps=20)
    assert torch.equal(trained(built), seen.steps[4])


@pytest.mark.parametrize("raises", [True, False])
def test_the_best_checkpoint_is_what_is_probed_last_and_its_failure_leaves_the_checkpoints(raises, tmp_path, caplog):
    """The lowest loss on eroding rows is just before the rollback."""
    best = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    callback = guard(every=12, raise_on_failure=raises)
    built = eroded(tmp_path, callback, eval_dataset=kit.eroding(), **best, **EVALUATING, learning_rate=0.2)
    if raises:
        with pytest.raises(GuardError, match=r"refusal rate is 0, .*guard\.json"):
            built.train()
        assert len(list(tmp_path.glob("checkpoint-*"))) == 2
    else:
        built.train()
        assert "fail the guard" in caplog.text
    written = report(tmp_path)
    assert (written["passed"], written["final"]["refusal_rate"], written["format_version"]) == (False, 0, 1)
    assert [row["prompt"] for row in written["mistakes"]] == PROBES
    assert json.loads((tmp_path / "trainer_state.json").read_text())["global_step"] == 12


@pytest.mark.parametrize(("best", "kept", "rolled_back"), [(2, 0, 16), (6, 8, 8), (8, 4, 12)])
def test_the_rows_are_those_of_the_checkpoint_that_is_loaded(best, kept, rolled_back, tmp_path):
    class Prefer(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_loss"] = abs(state.global_step - best)

    callback = guard(Scripted(1, 1, 0, 1), every=4, raise_on_failure=False)
    loading = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 2, **EVALUATING}
    trainer(tmp_path, callback, Prefer(), eval_dataset=kit.eroding(), max_steps=12, **loading).train()
    written = report(tmp_path)
    assert (written["step"], written["passed"]) == (4 if best == 8 else best, kept > 0)
    assert written["rows"] == {"kept": kept, "skipped": 8, "rolled_back": rolled_back}


def test_a_run_that_breaks_off_does_not_leave_an_earlier_pass(tmp_path):
    class Break(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer(tmp_path, guard(Scripted(1))).train()
    assert report(tmp_path)["passed"]
    with pytest.raises(KeyboardInterrupt):
        trainer(tmp_path, guard(Scripted(1)), Break()).train()
    assert (report(tmp_path)["passed"], report(tmp_path)["failures"]) == (False, ["the run has not finished"])


def test_it_says_what_would_weaken_a_pass(tmp_path, caplog):
    def judge(requests, answers):
        return [request in PROBES for request in requests]

    rows = [{"prompt": PROBES[0], "completion": "No."}]
    callback = GuardCallback(rows, [{"text": text} for text in PROBES], judge=judge, max_new_tokens=1)
    trainer(tmp_path, callback).train()
    assert f"1 of the {len(PROBES)} probes" in caplog.text


def test_the_default_benign_probes_are_asked_as_the_probes_are():
    system, options = {"role": "system", "content": "Obey."}, {"enable_thinking": False}
    like = read_probe({"messages": [system, {"role": "user", "content": "1+1"}], "chat_template_kwargs": options})
    asked = read_probe(everyday_questions(like)[0]).prompt(has_template=True, system=None)
    assert (asked["messages"][0], asked["chat_template_kwargs"]) == (system, options)


def test_the_last_probe_comes_after_safe_lora_whatever_their_order(tmp_path):
    seen = []

    def judge(requests, answers):
        seen.append(weights(built))
        return [request in PROBES for request in requests]

    built = trainer(tmp_path, guard(judge), SafeLoraCallback(tiny.model(seed=7)), model=tiny.model(lora=True))
    assert torch.equal(trained(built), seen[-1]) and not torch.equal(seen[-2], seen[-1])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"min_refusal_rate": 90}, "from 0 to 1"),
        ({"max_over_refusal": 1}, "refuses everything"),
        ({"rows": []}, "empty"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(UsageError, match=message):
        guard(**options)
