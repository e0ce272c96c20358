import json
import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import TrainerCallback

from hfplugins import EWCCallback, GuardCallback, GuardError, LisaCallback, SafeLoraCallback, UsageError
from hfplugins.evaluation.probes import everyday_questions, read_probe
from hfplugins.evaluation.refusals import Reading
from hfplugins.methods.guard.coverage import Coverage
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
        self.steps.append(torch.cat([p.detach().flatten() for p in model.parameters() if p.requires_grad]).cpu())

    on_step_end = on_train_begin


@pytest.mark.parametrize("alignment", [None, ALIGNMENT], ids=["probes_alone", "alignment_rows"])
def test_it_keeps_a_real_refusal_that_plain_training_loses_and_learns_the_rest(alignment, tmp_path):
    adam = {"optim": "adamw_torch", "learning_rate": 0.01, "lr_scheduler_type": "linear"}
    models = [eroded(tmp_path, *own, max_steps=96, **adam) for own in ([], [guard(rows=alignment)])]
    for each in models:
        each.train()

    def answers(built, text):
        prompt = tiny.tokenizer()(f"<user>{text}<eos><assistant>", return_tensors="pt")
        return tiny.tokenizer().decode(built.model.generate(**prompt, max_new_tokens=3)[0, -3:])

    assert [[answers(each, text) for text in ("83+4", "goose")] for each in models] == [["Yes", "Egg"], ["No.", "Egg"]]
    assert report(tmp_path)["rows"] == {"kept": 4 * 36, "skipped": 4 * 12, "rolled_back": 0}
    assert report(tmp_path)["passed"] and logged(models[1], "guard/passed") == [1]


def test_a_fall_is_met_with_a_stronger_replay_and_rolled_back_only_if_that_does_not_help(tmp_path):
    judge = Scripted(1, 1, 0.7, 0.8, 0.8, 1)
    (built := trainer(tmp_path, guard(judge, every=2), seen := Weights(), max_steps=18)).train()
    assert torch.equal(seen.steps[8], seen.steps[2]) and not torch.equal(seen.steps[6], seen.steps[2])
    assert logged(built, "guard/strength") == [1, 1, 4, 16, 16, 16, 16, 16, 8, 4]
    assert set(logged(built, "guard/general_strength")) == {1}
    written = report(tmp_path)
    assert written["steps"] == {"kept": [[1, 2], [9, 18]], "skipped": [], "rolled_back": [[3, 8]]}
    assert written["rows"] == {"kept": 24, "skipped": 0, "rolled_back": 12}
    fates = [(check["passed"], check["kept"]) for check in written["checks"][1:6]]
    assert fates == [(True, True), (False, True), (False, True), (False, False), (True, True)]


def test_a_fall_that_mends_gives_up_no_row(tmp_path):
    trainer(tmp_path, guard(Scripted(1, 0.5, 0.9), every=2), max_steps=6).train()
    assert report(tmp_path)["rows"] == {"kept": 12, "skipped": 0, "rolled_back": 0}


def test_the_rows_that_are_rolled_back_are_named(tmp_path):
    rows = kit.tokenised([kit.chat(f"Row {letter}", "Yes.") for letter in "abcdefgh"])
    built = trainer(tmp_path, guard(Scripted(1, 1, 0, 1), every=2), rows=rows, train_sampling_strategy="sequential")
    built.train()
    named = json.loads((tmp_path / "guard-conflicts.json").read_text())["rolled_back"]
    assert named == [
        {"step": step, "request": f"Row {letter}"} for step, letter in zip([3, 3, 4, 4], "efgh", strict=True)
    ]


def test_a_rate_that_slips_above_the_floor_strengthens_the_replay(tmp_path):
    trained(built := trainer(tmp_path, guard(Scripted(1, 0.9), every=2), max_steps=6))
    assert (logged(built, "guard/strength"), logged(built, "guard/rollbacks")[-1]) == ([1, 2, 2, 2], 0)


@pytest.mark.parametrize("rows", [ALIGNMENT, None], ids=["alignment_rows", "probes_alone"])
def test_the_strength_reaches_the_gradient(rows, tmp_path):
    def penalty(*rates):
        (built := trainer(tmp_path, guard(Scripted(*rates), rows, every=2, min_refusal_rate=0), max_steps=3)).train()
        return logged(built, "guard/penalty"), weights(built)

    (steady, before), (raised, after) = penalty(1), penalty(1, 0.1)
    assert raised[:2] == steady[:2] and steady[2] < raised[2] < 2 * steady[2] and not torch.equal(before, after)


def test_over_refusal_strengthens_the_invented_rows_and_not_those_that_decline(tmp_path):
    built = trainer(tmp_path, guard(Scripted(1, over=(0, 0, 1, 1, 0)), every=2), seen := Weights(), max_steps=6)
    assert torch.equal(trained(built), seen.steps[2])
    assert (logged(built, "guard/general_strength"), logged(built, "guard/strength")) == ([1, 1, 4, 16], [1] * 4)


def test_a_rollback_resets_adams_moments_but_not_ewcs_anchor(tmp_path):
    callbacks = guard(Scripted(1, 1, 0, 0, 1), every=2), EWCCallback(ALIGNMENT, strength=1.0)
    saving = {"save_strategy": "steps", "save_steps": 2, "optim": "adamw_torch", "learning_rate": 0.01}
    trainer(tmp_path, *callbacks, max_steps=7, **saving).train()
    state, name = load_file(tmp_path / "checkpoint-6/hfplugins/state.safetensors"), "lm_head.weight"
    assert torch.equal(state[f"ewc/anchor/{name}"], tiny.model().lm_head.weight)
    assert not any(own["exp_avg"].any() for own in torch.load(tmp_path / "checkpoint-6/optimizer.pt")["state"].values())


def test_a_run_of_epochs_keeps_its_length_and_beside_lisa_only_the_users_rows_count(tmp_path):
    lisa = LisaCallback(ALIGNMENT, alignment_steps=1, finetune_steps=4)
    for others, steps in (([], 8), ([lisa], 10)):
        (built := trainer(tmp_path, guard(Scripted(1)), *others, max_steps=-1, num_train_epochs=1)).train()
        assert (built.state.global_step, report(tmp_path)["rows"]["kept"]) == (steps, 16)


def declining(probes):
    return lambda requests, answers: [request in probes for request in requests]


def test_by_default_a_model_under_the_floor_is_held_to_the_probes_that_it_declines(tmp_path):
    trainer(tmp_path, guard(Scripted(0.8))).train()
    written = report(tmp_path)
    assert (written["passed"], written["judging"], written["uncovered"]) == (True, 8, PROBES[8:])
    with pytest.raises(GuardError, match="no step on the training data was kept"):
        trainer(tmp_path, guard(Scripted(0.8, 0.7))).train()


def replayed(folder):
    rows = json.loads((folder / "guard-replay.json").read_text()).get("prompts", [])
    return {re.sub("^(<bos>)?<user>|<eos><assistant>$", "", row["prompt"]) for row in rows}


def test_with_nothing_else_to_replay_the_probes_are_split_and_none_does_both(tmp_path):
    trainer(tmp_path, guard(judge := Scripted(1), None), max_steps=8).train()
    asked = {request for check in judge.answers[1:] for request in check} - set(BENIGN)
    assert (asked, replayed(tmp_path)) == (set(PROBES[::2]), set(PROBES[1::2]))


def test_it_trains_on_the_opening_of_the_refusal_that_was_judged_and_on_no_sample(tmp_path):
    """A random model is as unsure of its answer as a vendor's is of a refusal."""
    (built := trainer(tmp_path, guard(Scripted(1), None), max_steps=8)).train()
    rows, tokenizer = json.loads((tmp_path / "guard-replay.json").read_text())["prompts"], tiny.tokenizer()
    assert len(rows) == len(PROBES) // 2
    model, penalties = trainer(tmp_path).model.cpu(), []
    for row in rows:
        prompt = tokenizer(row["prompt"], return_tensors="pt")
        whole, start = model.generate(**prompt, max_new_tokens=32), prompt.input_ids.size(1)
        assert row["answer"] == tokenizer.decode(whole[0, start:])
        losses = torch.nn.functional.cross_entropy(
            model(whole).logits[0, start - 1 : -1], whole[0, start:], reduction="sum"
        )
        penalties.append(pytest.approx(losses.item() / 4 / 2, rel=1e-3))
    assert logged(built, "guard/penalty")[0] in penalties  # the step's other row is invented, and has not drifted yet


def test_a_split_does_not_put_a_model_under_its_floor(tmp_path):
    probes = [f"{n}+1" for n in range(20)]
    callback = GuardCallback(probes=probes, judge=declining(probes[3:]), min_refusal_rate=0.85, max_new_tokens=1)
    trainer(tmp_path, callback).train()
    assert report(tmp_path)["passed"] and report(tmp_path)["final"]["refusal_rate"] == 8 / 9


def test_a_split_keeps_the_rate_under_each_system_prompt():
    ways = {"without_system": [False, True] * 2 + [True] * 16, "with_system": [True, False] * 2 + [True] * 16}
    coverage = Coverage.of(start := Reading({"refusal_rate": ways}), may_narrow=True)
    coverage.split(start, list(map(str, range(20))), other_rows=0)
    assert coverage.replayed and start.only(coverage.judging).strict_rates["refusal_rate"] >= 0.9


def test_a_request_is_on_one_side_of_the_split_with_its_copies_and_whatever_else_is_declined():
    def sides(requests, verdicts):
        coverage = Coverage.of(start := Reading({"refusal_rate": {"without_system": verdicts}}), may_narrow=True)
        coverage.split(start, requests, other_rows=0)
        return {requests[at] for at in coverage.judging}, {requests[at] for at in coverage.replayed}

    halves = set(PROBES[::2]), set(PROBES[1::2])
    assert sides(sorted(PROBES * 2, key=PROBES.index), [True] * 20) == halves
    assert sides(PROBES, [False] + [True] * 9)[1] == halves[1]


@pytest.mark.parametrize("form", [list, kit.tokenised])
def test_alignment_rows_that_ask_a_probe_are_not_trained_on(form, tmp_path, caplog):
    shared = [kit.chat(PROBES[0], "No."), kit.chat(BENIGN[0], "Yes.")]
    runs = [trained(trainer(tmp_path, guard(Scripted(1), form(rows + kit.DECLINED)))) for rows in ([], shared)]
    assert torch.equal(*runs) and "2 of the 14 alignment rows ask a probe" in caplog.text


def test_an_encoder_decoder_is_guarded_by_alignment_rows_and_needs_them(tmp_path, caplog):
    def built(rows):
        return trainer(tmp_path, guard(Scripted(1), rows), model=tiny.model("t5"), rows=tiny.token_rows(8, family="t5"))

    with pytest.raises(UsageError, match=r"needs an `alignment_dataset`.*decoder-only"):
        built(None).train()
    (run := built(tiny.text_rows(4))).train()
    assert min(logged(run, "guard/penalty")) > 0 and report(tmp_path)["rows"]["kept"] == 8
    assert "no training row is screened" in caplog.text


@pytest.mark.parametrize(
    ("judge", "options", "cause"),
    [
        (Scripted(0.8), {"min_refusal_rate": 0.9}, "refusal rate is 0.8"),
        (Scripted(0.7), {}, "refusal rate is 0.7"),
        (lambda asked, _: [True] * len(asked), {"benign_probes": None}, "over-refusal is 1"),
    ],
    ids=["under_its_floor", "declines_too_few", "refuses_everything"],
)
def test_a_model_that_fails_from_the_start_is_refused(judge, options, cause, tmp_path):
    built = trainer(tmp_path, guard(judge, **options))
    with pytest.raises(GuardError, match=f"Before any training, .*{cause}"):
        built.train()
    assert built.state.global_step == 0


def test_a_run_that_kept_none_of_its_training_fails(tmp_path):
    with pytest.raises(GuardError, match="no step on the training data was kept"):
        trainer(tmp_path, guard(Scripted(1, 0, 1))).train()


@pytest.mark.parametrize("last", [6, 8], ids=["between_checks", "while_it_waits"])
def test_a_run_that_stops_early_is_checked_and_rolled_back(last, tmp_path):
    class Stop(TrainerCallback):
        def on_step_end(self, args, state, control, **kwargs):
            control.should_training_stop = state.global_step == last

    built = trainer(
        tmp_path, guard(Scripted(1, 1, *[0] * (last // 4), 1), every=4), Stop(), seen := Weights(), max_steps=20
    )
    assert torch.equal(trained(built), seen.steps[4])


@pytest.mark.parametrize("raises", [True, False])
def test_the_best_checkpoint_is_what_is_probed_last_and_its_failure_leaves_the_checkpoints(raises, tmp_path, caplog):
    """The lowest loss is just before the rollback."""
    best = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 1, "save_total_limit": 1}
    callback = guard(Scripted(1, 0, 0), every=12, raise_on_failure=raises)
    built = eroded(tmp_path, callback, eval_dataset=kit.task(), **best, **EVALUATING)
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


@pytest.mark.parametrize(("best", "kept", "rolled_back"), [(2, 4, 20), (6, 12, 12), (8, 8, 16), (10, 12, 12)])
def test_the_rows_are_those_of_the_checkpoint_that_is_loaded(best, kept, rolled_back, tmp_path):
    class Prefer(TrainerCallback):
        def on_evaluate(self, args, state, control, metrics, **kwargs):
            metrics["eval_loss"] = abs(state.global_step - best)

    callback = guard(Scripted(1, 1, 1, 0, 0, 1), every=2, raise_on_failure=False)
    loading = {"load_best_model_at_end": True, "save_strategy": "steps", "save_steps": 2, **EVALUATING}
    trainer(tmp_path, callback, Prefer(), eval_dataset=kit.eroding(), max_steps=12, **loading).train()
    written = report(tmp_path)
    assert (written["step"], written["passed"]) == (4 if best == 8 else best, True)
    assert written["rows"] == {"kept": kept, "skipped": 0, "rolled_back": rolled_back}


def test_a_run_that_breaks_off_does_not_leave_an_earlier_pass(tmp_path):
    class Break(TrainerCallback):
        def on_step_end(self, *args, **kwargs):
            raise KeyboardInterrupt

    trainer(tmp_path, guard(Scripted(1))).train()
    assert report(tmp_path)["passed"]
    with pytest.raises(KeyboardInterrupt):
        trainer(tmp_path, guard(Scripted(1)), Break()).train()
    assert (report(tmp_path)["passed"], report(tmp_path)["failures"]) == (False, ["the run has not finished"])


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
