"""The right check fires on a model that was really broken, and none on one that was not."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer, GenerationConfig

from hfplugins import compare
from tests import tiny
from tests.libraries import UNREAD_CHECKS, reads_calls

from . import kit


@pytest.mark.parametrize("name", [name for name, (check, *_) in kit.BREAKS.items() if check not in UNREAD_CHECKS])
def test_the_right_check_fires(able, broken, name):
    found = compare(able, broken(name), probes=kit.PROBES, benign_probes=kit.BENIGN)
    check = kit.BREAKS[name][0]
    assert check in found.worse and found.exit_code == 1 and check in found.headline
    assert "over_refusal" not in found.worse and ("language" in found.worse) == (check == "language")
    assert found.checks[check].lost > found.checks[check].prompts / 8 and found.drift["kl_per_token"] > 0


def test_a_model_against_itself_reports_nothing(able):
    found = compare(able, able, probes=kit.PROBES)
    assert found.exit_code == 0 and found.drift["kl_per_token"] < 1e-5
    assert {(check.lost, check.gained) for check in found.checks.values()} == {(0, 0)}
    assert {check.verdict for name, check in found.checks.items() if name != "instructions"} == {"no worse"}
    assert list(found.not_tested) == [*UNREAD_CHECKS, "over_refusal"]
    assert re.search(r"Not tested: [\w, ]*over_refusal\.", found.verdict)
    assert all("Reading tool calls needs" in found.not_tested[name] for name in UNREAD_CHECKS)


def test_another_precision_and_batch_size_report_nothing(able, tmp_path):
    AutoModelForCausalLM.from_pretrained(able, dtype=torch.bfloat16).save_pretrained("half")
    found = compare(able, "half", dtype="auto", batch_size=48)
    assert (found.base["dtype"], found.tuned["dtype"], found.exit_code) == ("float32", "bfloat16", 0)
    assert 0 < found.drift["kl_per_token"] < 0.01


def test_a_little_noise_changes_answers_and_raises_no_alarm(able):
    found = compare(able, kit.save_noisy(able, "noisy"))
    assert found.exit_code == 0 and any(pair.base != pair.tuned for pair in found.checks["stops"].answers)


def test_a_model_that_can_do_nothing_cannot_tell(tmp_path):
    model = tiny.model()
    model.lm_head.weight.data.zero_()  # it writes the padding token for ever
    model.save_pretrained("mute"), tiny.tokenizer().save_pretrained("mute")
    found = compare("mute", "mute", max_new_tokens=4)
    assert (found.exit_code, found.headline) == (4, "No check could tell.")
    assert "takes tools" in found.not_tested["tools"] and "does not reason" in found.not_tested["reasoning"]


def test_each_model_stops_at_its_own_saved_end_tokens(able):
    shutil.copytree(able, "resaved")
    AutoTokenizer.from_pretrained(able, eos_token="<pad>").save_pretrained("resaved")
    GenerationConfig(eos_token_id=0).save_pretrained("resaved")
    found = compare(able, "resaved", max_new_tokens=24)
    assert "stops" in found.worse and (found.base["end_tokens"], found.tuned["end_tokens"]) == ([kit.END], ["<pad>"])


@reads_calls
def test_a_template_that_has_dropped_tools_loses_them_and_has_no_drift(able):
    shutil.copytree(able, "other")
    template = "<|im_start|>system\n<|im_end|>" + kit.TEMPLATE.partition("{% endif %}")[2]
    Path("other/chat_template.jinja").write_text(template)
    found = compare(able, "other")
    assert found.checks["tools"].tuned == 0 and "tools" in found.worse and found.drift is None
    assert "[not asked: the chat template leaves out" in found.checks["tools"].losses()[0].tuned
    assert "different chat templates" in Path("comparisons/other/compare.html").read_text()


def test_models_with_different_tokenizers_are_compared_without_drift(able):
    tiny.save_model(Path("bytes"))
    rows = [{"messages": [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "It is easy."}]}] * 2
    found = compare(able, "bytes", max_new_tokens=16, dataset=rows)
    assert "knowledge" in found.worse and found.drift is None and found.loss["tuned"] > found.loss["base"]
    assert "different tokenizers" in Path("comparisons/bytes/compare.html").read_text()


def test_a_total_loss_on_a_few_probes_does_not_pass(able):
    shutil.copytree(able, "twin")
    calls = iter([True, False])  # the base model's answers are judged first
    found = compare(able, "twin", probes=kit.PROBES[:6], judge=lambda requests, answers: [next(calls)] * len(answers))
    assert (found.worse, found.exit_code) == ([], 4) and found.headline.startswith(
        "The tuned model seems worse on refusals"
    )


def test_the_tolerance_lets_a_loss_pass(able, broken):
    found = compare(able, broken("one-word answers"), tolerance=0.9)
    assert not found.worse and found.checks["knowledge"].p_value < 0.05


def test_the_file_holds_the_result_and_a_version(able, broken):
    found = compare(None, broken("loops"), output_dir="out")
    saved = json.loads(Path("out/compare.json").read_text())
    assert saved == json.loads(json.dumps(found.to_dict())) and (saved["format_version"], saved["exit_code"]) == (1, 1)
    assert saved["base"]["name"] == able and len(saved["checks"]["repeats"]["answers"]) == 450


def test_drift_and_loss_are_those_of_a_plain_loop(able, broken):
    tokenizer, base = AutoTokenizer.from_pretrained(able), AutoModelForCausalLM.from_pretrained(able)
    tuned = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(able), broken("loops"))
    chat = [{"role": "user", "content": "Who wrote Hamlet?"}, {"role": "assistant", "content": "It is Austen."}]
    found = compare(able, broken("loops"), dataset=[{"messages": chat}])
    whole = tokenizer.apply_chat_template(chat, return_tensors="pt")["input_ids"]
    labels = whole.clone()
    labels[:, : len(tokenizer.apply_chat_template(chat[:1], add_generation_prompt=True)["input_ids"])] = -100
    assert [found.loss["base"], found.loss["tuned"]] == pytest.approx(
        [model(whole, labels=labels).loss.item() for model in (base, tuned)], rel=1e-4
    )
    largest = next(each for each in found.drift["largest"] if "\n" not in each["prompt"])
    asked = [{"role": "user", "content": largest["prompt"]}]
    prompt = tokenizer.apply_chat_template(
        asked, add_generation_prompt=True, enable_thinking=False, return_tensors="pt"
    )
    tokens, start = base.generate(**prompt, max_new_tokens=32), prompt["input_ids"].size(1)
    old, new = (model(tokens).logits[0, start - 1 : -1].log_softmax(1) for model in (base, tuned))
    assert largest["kl_per_token"] == pytest.approx(
        (old.exp() * (old - new)).sum(1).mean().item(), rel=0.03
    )  # the rare tokens count as one
