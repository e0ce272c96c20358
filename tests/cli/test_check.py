import json
import os
import shutil
from pathlib import Path

import pytest
import torch
import yaml
from accelerate.commands.launch import _validate_launch_command, launch_command_parser
from accelerate.utils import prepare_deepspeed_cmd_env, prepare_multi_gpu_env
from transformers import AutoConfig

from hfplugins.cli import backends, launch
from hfplugins.cli.main import main
from hfplugins.cli.run import run
from tests import tiny
from tests.cli.project import KINDS, LISA, ROOT, STOP, crash, write_rows

CONFIGS = ROOT / "recipes" / "accelerate"
EWC = {"name": "ewc", "fisher_dataset": "side.jsonl", "strength": 1}
WATCH = {"name": "watch", "probes": ["a"]}
ANCHOR = {"name": "anchor", "metric": "loss", "every": 1}
GUARD = {"name": "guard", "alignment_dataset": "side.jsonl", "probes": ["a"], "min_refusal_rate": 0}


def recipe_of(project, kind, **settings):
    rows, keys = KINDS[kind]
    write_rows("rows.jsonl", rows)
    return project.recipe(**keys | {"trainer": kind, "dataset_name": "rows.jsonl"} | settings)


def files():
    return {path: path.stat().st_mtime_ns for path in Path().rglob("*")}


@pytest.mark.parametrize("kind", KINDS)
def test_a_launch_is_checked_without_weights_processes_or_files(project, kind):
    shutil.copytree(project.model, "model")
    Path("model/model.safetensors").write_text("no weights")
    recipe_of(project, kind, model_name_or_path="model", plugins=[WATCH], accelerate_config=str(CONFIGS / "zero3.yaml"))
    before, environment = files(), {name for name in os.environ if "DEEPSPEED" in name}
    said = project.check("--num_processes", "3")
    assert "the back end: zero3, on 3 processes" in said
    assert "watch: nothing refused" in said
    assert "start a run in out" in said
    assert (
        f"accelerate launch --num_processes 3 --config_file {CONFIGS}/zero3.yaml -m hfplugins run recipe.yaml" in said
    )
    assert (files(), {name for name in os.environ if "DEEPSPEED" in name}) == (before, environment)
    assert not torch.distributed.is_initialized()


@pytest.mark.parametrize(("family", "last"), [("llama", "31.mlp"), ("gpt2", "11.mlp"), ("bamba", "31.feed_forward")])
def test_a_full_size_model_is_checked_by_its_own_module_names(project, family, last):
    AutoConfig.for_model(family).save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    Path("large/model.safetensors").write_text("no weights")
    project.recipe(model_name_or_path="large", plugins=[EWC | {"target_modules": [last]}])
    assert "ewc: nothing refused" in project.check()
    assert "matches no module" in project.error("--plugins.ewc.target_modules", "[32.mlp]", command="check")


def test_a_plugin_hears_the_length_of_the_whole_run_and_not_that_of_the_sample(project, caplog):
    write_rows("train.jsonl", tiny.text_rows(1000))
    project.recipe(plugins=[LISA], max_steps=..., num_train_epochs=3, gradient_accumulation_steps=3, num_processes=2)
    project.check()
    assert "join the 252 on the training data" in caplog.text  # 3 * ceil(1000 / (2 * 3 * 2))


def explode(*args, **kwargs):
    raise SystemExit("`check` has called the user's function")


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("sft", {"plugins": [{"name": "anchor", "score_fn": f"{__name__}:explode", "every": 1}]}),
        ("ppo", {"rollout_func": f"{__name__}:explode", "reward_funcs": [f"{__name__}:explode"]}),
        ("stableprompt", {"target": f"{__name__}:explode"}),
        ("astprompter", {"scorer": f"{__name__}:explode"}),
    ],
)
def test_no_function_of_the_users_is_called(project, kind, settings):
    recipe_of(project, kind, **settings)
    assert "No mistake was found" in project.check()


def test_the_plugins_after_a_guard_whose_judge_is_a_classifier_are_checked(project):
    tiny.model("bert").save_pretrained("judge")
    tiny.tokenizer().save_pretrained("judge")
    project.recipe(plugins=[GUARD | {"judge": "judge", "judge_label": "LABEL_1"}, LISA, LISA])
    assert "lisa and lisa_2 both replace the batches" in project.error(command="check")
    assert "`judge_label` is 'no'" in project.error("--plugins.guard.judge_label", "no", command="check")


def test_a_model_that_cannot_be_made_tiny_is_named_as_not_checked(project, capsys):
    AutoConfig.for_model("mamba2").save_pretrained("large")
    tiny.tokenizer().save_pretrained("large")
    Path("large/model.safetensors").write_text("no weights")
    assert main(["check", project.recipe(model_name_or_path="large", plugins=[LISA])]) == 0
    said = capsys.readouterr().out
    assert "the dry run failed" in said and "nothing refused" not in said


def test_it_says_what_run_would_do_with_the_folder_and_leaves_it_alone(project):
    recipe = project.recipe(plugins=[LISA, STOP], save_steps=2)
    crash(recipe, 3)
    before = files()
    said = project.check()
    assert "resume from out/checkpoint-2" in said
    assert "the hooks of stop, which were not called" in said
    assert "learning_rate: was 0.01, now 0.1" in project.error("--learning_rate", "0.1", command="check")
    assert "backend: was single, now zero2" in project.error("--accelerate_config", "zero2", command="check")
    assert files() == before
    run(recipe)
    assert "do nothing in out" in project.check()


def test_an_earlier_adapter_is_checked_as_the_one_that_trains(project):
    run(project.recipe(use_peft=True, lora_r=2, max_steps=1, output_dir="adapter"))
    shutil.copytree(project.model, "base")
    plugins = [{"name": "safe_lora", "base_model": "base"}, EWC | {"target_modules": ["q_proj"]}]
    for kind in ("sft", "dpo"):
        recipe_of(project, kind, model_name_or_path="adapter", plugins=plugins)
        assert "safe_lora, ewc: nothing refused" in project.check()
    assert "`lora_r` is 4, but the adapter" in project.error("--lora_r", "4", command="check")


@pytest.mark.parametrize(
    ("kind", "settings", "said"),
    [
        ("sft", {"plugins": [LISA, LISA]}, "lisa and lisa_2 both replace the batches"),
        ("sft", {"plugins": [LISA | {"alignment_steps": 4}]}, "The run has 4 step(s)"),
        ("sft", {"plugins": [{"name": "guard"}]}, "needs `probes="),
        ("sft", {"plugins": [{"name": "vaccine", "target_modules": ["nope"]}]}, "matches no module"),
        ("sft", {"plugins": [EWC | {"target_modules": ["mlp"]}], "use_peft": True}, "selects no trainable weight"),
        ("sft", {"plugins": [{"name": "safe_lora", "base_model": "MODEL"}]}, "and the model has none"),
        ("sft", {"plugins": [WATCH, ANCHOR | {"every": None}]}, "The trainer never evaluates"),
        ("sft", {"plugins": [ANCHOR]}, "the trainer has no `eval_dataset`"),
        ("sft", {"plugins": [ANCHOR | {"update_reference": True}]}, "Turn it off for SFTTrainer"),
        ("sft", {"plugins": [WATCH | {"max_new_tokens": 10_000}]}, "leaves no room for 10000 more"),
        ("sft", {"eos_token": "<absent>"}, "SFTTrainer cannot be built"),
        ("sft", {"use_peft": True, "lora_target_modules": ["nope"]}, "SFTTrainer cannot be built"),
        ("sft", {"plugins": [{"name": "safe_lora", "base_model": "MODEL"}], "use_peft": True}, "the same weights"),
        ("stableprompt", {"max_prompt_tokens": 250}, "the target's 256 positions"),
        ("dpo", {"plugins": [{"name": "constrained_sft"}]}, "DPOTrainer has another kind of loss"),
        ("dpo", {"use_peft": True, "sync_ref_model": True}, "DPOTrainer cannot be built"),
        ("dpo", {"plugins": [ANCHOR | {"update_reference": True}], "precompute_ref_log_probs": True}, "would go stale"),
        ("ppo", {"plugins": [{"name": "vaccine"}]}, "cannot run under `PPOTrainer`"),
        ("ppo", {"plugins": [ANCHOR]}, "`PPOTrainer` has no evaluation"),
        ("context_tuning", {"plugins": [EWC]}, "a plugin cannot bring batches"),
    ],
)
def test_it_refuses_what_training_would_and_in_the_same_words(project, kind, settings, said):
    path = Path(recipe_of(project, kind, **settings))
    path.write_text(path.read_text().replace("MODEL", str(project.model)))
    message = project.error(command="check")
    assert not Path("out").exists()
    assert said in message
    assert message[message.index("hfplugins: error") :] in project.error()


def config(kind, **more):
    return {"compute_environment": "LOCAL_MACHINE", "distributed_type": kind, "num_processes": 2, **more}


NVME = config("DEEPSPEED", deepspeed_config={"zero_stage": 3, "offload_param_device": "nvme"})
FSDP1, FSDP2 = (config("FSDP", fsdp_config={"fsdp_version": version}) for version in (1, 2))
SPLIT = FSDP2 | {"parallelism_config": {"parallelism_config_tp_size": 2}}
IN_FP32 = {"zero_optimization": {"stage": 1}, "data_types": {"grad_accum_dtype": "fp32"}}


@pytest.mark.parametrize(
    ("kind", "settings", "launched", "said"),
    [
        ("sft", {"plugins": [WATCH]}, NVME, "NVMe offload"),
        ("sft", {"plugins": [LISA]}, FSDP1, "FSDP1 is not supported"),
        ("sft", {"plugins": [{"name": "vaccine"}]}, SPLIT, "Tensor, context and sequence parallelism"),
        ("sft", {"plugins": [LISA], "deepspeed": IN_FP32, "bf16": True}, None, "BF16_Optimizer"),
        ("sft", {"deepspeed": {"gradient_accumulation_steps": 8}}, None, "disagrees with the recipe"),
        ("sft", {"deepspeed": "absent.json"}, None, "Cannot read absent.json"),
        ("sft", {"deepspeed": IN_FP32}, FSDP2, "Both DeepSpeed and FSDP"),
        ("sft", {"plugins": [LISA], "save_on_each_node": True}, config("MULTI_GPU", num_machines=2), "each_node"),
        (
            "sft",
            {"plugins": [{"name": "vaccine"}], "activation_offloading": True},
            FSDP2,
            "a plugin's probe is another",
        ),
        ("sft", {}, {"distributed_type": "MULTI_GPU", "processes": 2}, "is not a launch config"),
        ("sft", {"num_processes": "two"}, None, "`num_processes` must be a whole number"),
        ("sft", {"env": {"LOCAL_RANK": "0"}}, None, "`check` runs without a launcher"),
        ("sft", {"output_dir": "train.jsonl/out"}, None, "a file is in the way"),
        ("ppo", {"reward_funcs": ["math:sqrt"]}, None, "must take keywords"),
        ("ppo", {}, FSDP2, "runs on one process, DDP or DeepSpeed"),
        ("ppo", {"num_processes": 4}, None, "has 24 rows, and one step takes 32"),
        ("ppo", {"reward_funcs": ["./absent"]}, None, "./absent, which is not a folder"),
        ("stableprompt", {"plugins": [WATCH | {"alignment_dataset": "side.jsonl"}]}, None, "needs `host.side_data`"),
        ("context_tuning", {}, FSDP2, "runs on one process, DDP or DeepSpeed"),
        ("context_tuning", {"plugins": [{"name": "constrained_sft"}]}, None, "needs `labels` in each batch"),
        ("astprompter", {"plugins": [WATCH | {"max_new_tokens": 10_000}]}, None, "leaves no room"),
        ("astprompter", {"plugins": [LISA]}, None, "a plugin cannot bring batches"),
        ("astprompter", {"audit_only": True}, None, "`audit_only` needs a `target`"),
    ],
)
def test_it_refuses_what_cannot_work_on_the_named_back_end(project, kind, settings, launched, said):
    Path("launch.yaml").write_text(yaml.safe_dump(launched))
    recipe_of(project, kind, **settings, accelerate_config="launch.yaml" if launched else ...)
    message = project.error(command="check")
    assert said in message
    assert message.count("hfplugins: error") == 1


def test_a_back_end_is_refused_only_for_the_plugins_that_it_fails(project):
    Path("launch.yaml").write_text(yaml.safe_dump(FSDP1))
    project.recipe(plugins=[{"name": "vaccine"}, {"name": "random_vaccine", "variance": 1}])
    assert "the back end: fsdp, on 2 processes" in project.check("--accelerate_config", "launch.yaml")
    assert "lisa_2: nothing refused" in project.check("--plugins", json.dumps([LISA, LISA | {"alignment_steps": 0}]))


def test_run_refuses_a_back_end_before_a_model_loads(project):
    recipe_of(project, "ppo", env={"ACCELERATE_USE_FSDP": "true"})
    assert "runs on one process, DDP or DeepSpeed" in project.early_error()
    del os.environ["ACCELERATE_USE_FSDP"]
    project.recipe(plugins=[LISA], env={"PARALLELISM_CONFIG_TP_SIZE": 2})
    assert "Tensor, context and sequence parallelism" in project.early_error()


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_a_launch_config_is_read_as_the_back_end_that_its_processes_get(project, monkeypatch, path):
    monkeypatch.chdir(ROOT)
    planned = backends.find_backend(launch.launch_options({"accelerate_config": str(path)}), {})
    args = _validate_launch_command(launch_command_parser().parse_args(["--config_file", str(path), "script"]))[0]
    args.deepspeed_fields_from_accelerate_config = ""  # which `launch_command` would add
    os.environ.update(prepare_deepspeed_cmd_env(args)[1] if args.use_deepspeed else prepare_multi_gpu_env(args))
    os.environ["WORLD_SIZE"] = str(args.num_processes)
    assert backends.running({}) == planned
    assert planned.name == path.stem.removesuffix("_cpu").replace("fsdp2", "fsdp")
