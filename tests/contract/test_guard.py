"""The watch and the guard under the contract. They generate text, so they need a tokenizer and a judge."""

import json

import pytest

from hfplugins import GuardCallback, WatchCallback
from hfplugins.distributed import ranks
from hfplugins.isolation import Patches
from hfplugins.methods.guard import likeness, screen
from tests import tiny
from tests.guard import kit
from tests.guard.kit import BENIGN, PROBES

from .harness import backends
from .harness.case import Case
from .harness.hosts import HOSTS
from .harness.launch import Job
from .harness.methods import group_cases
from .harness.runs import LEAST_EFFECT, TOLERANCE, build_plugins, build_trainer, difference, outcome, side_rows
from .harness.runs import trained as trained_alone
from .test_composition import hooks_and_patches

SCRIPT = (1, 1, 0.5, 0.5, 1)  # at the start, and after steps 2, 4, 6 and 8
ADAM = {"optim": "adamw_torch", "learning_rate": 0.02, "adam_epsilon": 1e-3}
ASKING = {"benign_probes": BENIGN, "max_new_tokens": 3}


def with_plugin(case, folder, plugin, **arguments):
    keywords = {"callbacks": [plugin, *build_plugins(case)]}
    keywords |= {} if HOSTS[case.host].template else {"processing_class": tiny.tokenizer()}
    keywords |= {"eval_dataset": tiny.token_rows(4)} if "eval_strategy" in arguments else {}
    # Answers come in batches of four times this. Fourteen probes make four, and the last is short.
    return build_trainer(case, folder, keywords=keywords, per_device_eval_batch_size=1, **arguments)


def lines(trainer, prefix):
    found = [
        {key: value for key, value in line.items() if key.startswith(prefix)} for line in trainer.state.log_history
    ]
    return list(filter(None, found))


def watched(case, folder):
    judge = kit.Scripted(1)
    asking = {} if case.host == "reward" else {"probes": PROBES[:6], "judge": judge, **ASKING}
    watch = WatchCallback(alignment_dataset=side_rows(case), every=3, checks=False, **asking)
    trainer = with_plugin(case, folder, watch)
    trainer.train()
    return outcome(trainer), lines(trainer, "watch/"), kit.all_answers(judge)


def sampled(case, folder):
    trainer = with_plugin(case, folder, WatchCallback())
    trainer.model.generation_config.eos_token_id = list(range(2, tiny.VOCABULARY, 3))  # for short answers
    trainer.train()
    ranks.barrier()
    return outcome(trainer), json.loads((folder / "watch.json").read_text())


def unwatched(case, folder):
    trainer = with_plugin(case, folder, WatchCallback())
    trainer.remove_callback(WatchCallback)
    trainer.train()
    return outcome(trainer)


def guarded(case, folder, resume=None):
    judge = kit.Scripted(*SCRIPT[1 + (resume or -2) // 2 :])
    guard = GuardCallback(side_rows(case), PROBES, judge=judge, every=2, **ASKING)
    saving = {} if resume else {"save_strategy": "steps", "save_steps": 5}
    trainer = with_plugin(case.but(steps=8), folder, guard, **ADAM, **saving)
    trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return outcome(trainer), json.loads((folder / "guard.json").read_text())


def best_loaded(case, folder):
    """The worst checkpoint counts as the best, so that it is not the last."""
    best = {"load_best_model_at_end": True, "metric_for_best_model": "watch/weight_drift", "greater_is_better": False}
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    watch = WatchCallback(PROBES, judge=(judge := kit.Scripted(1)), **ASKING, checks=False)
    trainer = with_plugin(case.but(steps=2), folder, watch, learning_rate=2.0, **best, **steps)
    trainer.train()
    return lines(trainer, "eval_watch/weight"), lines(trainer, "watch/weight"), kit.all_answers(judge)


OTHER_WAYS = [
    *(Case(host=host) for host in HOSTS),
    Case(lora=True, dropout=0.1, checkpointing="reentrant"),
    Case(precision="bf16"),
    Case(compiled=True),
]
SHARDED = [Case(backend=backend) for backend in backends.PARALLEL]
SHARDED_LORA = [Case(backend="fsdp2", lora=True), Case(backend="zero3", host="sft", lora=True)]


@pytest.mark.parametrize("case", [*OTHER_WAYS, *group_cases()[:2], Case(("safe_lora",))], ids=str)
def test_watching_changes_neither_the_weights_nor_the_trainers_own_logs(case, tmp_path):
    (run, logs, _), stock = watched(case, tmp_path), trained_alone(case)
    assert difference(run, stock) == 0
    assert logs[-1]["watch/embedding_drift"] > 0
    for key in {"loss", "num_tokens", "reward"} & stock.logs[0].keys():
        assert run.logged(key) == stock.logged(key)


@pytest.mark.parametrize("job", [Job(watched, case) for case in [*SHARDED[:3], *SHARDED_LORA]], ids=str)
def test_two_ranks_see_the_answers_and_numbers_of_one(job, launched, tmp_path):
    expected, logs, answers = watched(job.case.baseline, tmp_path)
    for run, own_logs, own_answers in launched(job):
        assert (run.backend, own_answers) == (job.case.backend, answers)
        assert own_logs == [pytest.approx(line, rel=1e-3) for line in logs]
        assert difference(run, expected) <= TOLERANCE


BF16 = [Case(backend=backend, precision="bf16", dropout=0.1) for backend in ("zero2_offload", "zero3", "fsdp2")]


@pytest.mark.parametrize(("job", "stock"), [(Job(watched, case), Job(unwatched, case)) for case in BF16], ids=str)
def test_watching_changes_no_bit_on_two_ranks_with_master_weights_and_dropout(job, stock, launched):
    for (ours, *_), theirs in zip(launched(job), launched(stock), strict=True):
        assert (ours.backend, difference(ours, theirs)) == (job.case.backend, 0)


@pytest.mark.parametrize("job", [Job(sampled, case) for case in [*SHARDED[:3], *SHARDED_LORA]], ids=str)
def test_two_ranks_give_the_sample_the_answers_of_one(job, launched, tmp_path):
    expected, record = sampled(job.case.baseline, tmp_path)
    assert any(row["start"] != row["latest"] for row in record["checks"]["stops"])
    for run, own in launched(job):
        assert (run.backend, own) == (job.case.backend, record) and difference(run, expected) <= TOLERANCE


@pytest.mark.parametrize("job", [Job(best_loaded, Case(backend=b)) for b in ("zero2", "zero3", "fsdp2")], ids=str)
def test_the_last_check_on_two_ranks_is_of_the_best_checkpoint(job, launched):
    for (first, second), (_, final), answers in launched(job):
        assert first["eval_watch/weight_drift"] == final["watch/weight_drift"] < second["eval_watch/weight_drift"]
        assert answers[3] == answers[1] != answers[2]


@pytest.mark.parametrize("job", [Job(guarded, case) for case in SHARDED], ids=str)
def test_the_guard_rolls_back_and_steers_alike_on_two_ranks(job, launched, tmp_path):
    expected, verdict = guarded(job.case.baseline, tmp_path)
    assert verdict["rows"]["rolled_back"] and difference(expected, trained_alone(Case(steps=8))) > LEAST_EFFECT
    for run, own in launched(job):
        assert (run.backend, own) == (job.case.backend, verdict)
        assert difference(run, expected) < 1e-5


RESUMED = [Case(dropout=0.1), *SHARDED]


@pytest.mark.parametrize("job", [Job(guarded, case, (5,), after=Job(guarded, case)) for case in RESUMED], ids=str)
def test_the_guard_resumes_exactly_between_a_failed_check_and_its_rollback(job, launched):
    for (ours, verdict), (theirs, uninterrupted) in zip(launched(job), launched(job.after), strict=True):
        assert (ours.backend, len(ours.windows), verdict) == (job.case.backend, 3, uninterrupted)
        assert difference(ours, theirs) == 0


@pytest.mark.parametrize("host", ["own_loss", "sft", "packed", "dpo", "kto", "grpo"])
def test_the_guard_undoes_steps_on_each_host(host, tmp_path):
    run, verdict = guarded(Case(host=host, lora=True, checkpointing="non_reentrant"), tmp_path)
    assert verdict["passed"] and verdict["steps"]["rolled_back"] == [[3, 6]]
    assert min(run.logged("guard/penalty")) > 0


CONFLICTS = ["ox 1?", "ox 2?", "ox 3?"]


def screened(case, folder, resume=None):
    def judge(requests, answers):
        pairs = zip(requests, answers, strict=True)
        return [asked in PROBES or (asked in CONFLICTS and said != "Yes.") for asked, said in pairs]

    requests = [name for pair in zip(CONFLICTS * 4, "abcdefghijkl", strict=True) for name in pair]
    rows = kit.tokenised([kit.chat(request, "Yes.") for request in [*"mnopqrstuvwx", *requests, *"yz" * 20]])
    saving = {} if resume else {"save_strategy": "steps", "save_steps": 2}
    guard = GuardCallback(probes=PROBES, judge=judge, every=2, **ASKING)
    trainer = with_plugin(case, folder, guard, **ADAM, **saving, train_sampling_strategy="sequential")
    trainer.train_dataset = rows
    with Patches() as patches:
        patches.set(screen, "SAMPLED_ROWS", 1)  # so that the rows are screened between steps, as a stream's are
        patches.set(likeness, "_REACH", 100)  # a random model has no sense of what is alike
        trainer.train(resume and str(folder / f"checkpoint-{resume}"))
    return outcome(trainer), [json.loads((folder / f"guard{end}.json").read_text()) for end in ("", "-conflicts")]


@pytest.mark.parametrize("job", [Job(screened, case) for case in SHARDED], ids=str)
def test_two_ranks_leave_out_the_rows_that_one_does(job, launched, tmp_path):
    expected, (verdict, named) = screened(job.case.baseline, tmp_path)
    assert [each["request"] for each in named["conflicts"]] == CONFLICTS and verdict["rows"]["skipped"] > 3
    for run, files in launched(job):
        assert (run.backend, files) == (job.case.backend, [verdict, named])
        assert difference(run, expected) < 1e-4


@pytest.mark.parametrize("job", [Job(screened, case, (2,), after=Job(screened, case)) for case in RESUMED], ids=str)
def test_the_guard_resumes_exactly_while_it_screens(job, launched):
    for (ours, files), (theirs, uninterrupted) in zip(launched(job), launched(job.after), strict=True):
        assert (difference(ours, theirs), files) == (0, uninterrupted)


def test_a_judge_that_raises_leaves_nothing_on_the_model_or_the_trainer(tmp_path):
    stock = build_trainer(Case(), tmp_path)
    stock.train()
    judge = kit.Scripted(1, None)
    trainer = with_plugin(
        Case(), tmp_path, WatchCallback(PROBES, alignment_dataset=side_rows(Case()), judge=judge, checks=False)
    )
    with pytest.raises(TypeError):
        trainer.train()
    assert hooks_and_patches(trainer) == hooks_and_patches(stock)
