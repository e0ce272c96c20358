import json
import os
import shlex
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest
from accelerate.commands.config.config_args import load_config_from_file
from accelerate.commands.launch import launch_command_parser

from hfplugins.cli.run import run
from tests.cli.project import LISA, ROOT, distance, write_rows
from tests.context_tuning.kit import rows as few_shot_rows

CONFIGS = ROOT / "recipes" / "accelerate"
WITNESS = {"name": "tests.cli.project:Witness"}


def launch(words, succeeds=True, *, on_gpu=False):
    with socket.socket() as free:
        free.bind(("127.0.0.1", 0))
        port = free.getsockname()[1]
    words = [*words[:2], "--main_process_port", str(port), *words[2:]]
    hidden = {} if on_gpu else {"CUDA_VISIBLE_DEVICES": ""}  # NCCL refuses ranks that share a GPU
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, env=os.environ | hidden) as launcher:
        try:
            output = launcher.communicate(timeout=600)[0].decode()
        finally:
            launcher.send_signal(signal.SIGTERM)  # unlike a kill, this also ends its workers
    assert (launcher.returncode == 0) == succeeds, output
    return output


def answer(project, *flags):
    return shlex.split(project.error(*flags).splitlines()[-1])


@pytest.mark.parametrize("path", sorted(CONFIGS.glob("*.yaml")), ids=lambda path: path.name)
def test_a_launch_config_selects_the_back_end_that_it_is_named_for(path):
    config = load_config_from_file(str(path))
    options = config.deepspeed_config | config.fsdp_config
    assert options.keys() <= vars(launch_command_parser().parse_args(["script"])).keys()
    if file := options.get("deepspeed_config_file"):
        options["zero_stage"] = json.loads((ROOT / file).read_text())["zero_optimization"]["stage"]
    selected = {
        "MULTI_GPU": "ddp",
        "DEEPSPEED": f"zero{options.get('zero_stage')}",
        "FSDP": f"fsdp{options.get('fsdp_version')}",
    }
    assert selected[config.distributed_type.value] == path.stem.removesuffix("_cpu")
    assert not config.use_cpu
    assert f"--config_file recipes/accelerate/{path.name} -m hfplugins run" in path.read_text().splitlines()[0]


@pytest.mark.launches
def test_zero3_on_two_processes_trains_the_weights_of_one_process(project):
    Path("recipes").symlink_to(ROOT / "recipes")
    run(project.recipe(use_peft=True, lora_r=2, lora_dropout=0, output_dir="aligned"))
    lisa = {**LISA, "proximal_warmup": 0}
    recipe = project.recipe(model_name_or_path="aligned", plugins=[lisa, WITNESS], optim="sgd", learning_rate=0.1)
    run(recipe, ["--output_dir", "one", "--gradient_accumulation_steps", "2"])
    run(recipe, ["--output_dir", "no_pull", "--gradient_accumulation_steps", "2", "--plugins.lisa.rho", "0"])
    words = answer(project, "--accelerate_config", "recipes/accelerate/zero3_cpu.yaml")
    assert words[:4] == ["accelerate", "launch", "--config_file", "recipes/accelerate/zero3_cpu.yaml"]
    launch(words)
    (first, total), (second, _) = (json.loads(Path(f"out/held-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second == total / 2
    assert distance("out", "one") < 1e-6
    assert distance("out", "no_pull") > 1e-4
    assert "backend: was zero3, now single" in project.error()


@pytest.mark.launches
def test_num_processes_and_deepspeed_keys_shard_all_weights_when_launched_as_answered(project):
    run(project.recipe(optim="sgd", gradient_accumulation_steps=2, output_dir="one"))
    config = Path(shutil.copy(CONFIGS / "zero3_cpu.json", "zero.json"))
    project.recipe(optim="sgd", num_processes=2, deepspeed="zero.json", plugins=[WITNESS])
    launch(answer(project))
    assert "do nothing in out" in project.check()
    config.write_text(json.dumps(json.loads(config.read_text()) | {"prescale_gradients": True}))
    assert "DeepSpeed config: changed" in project.error(command="check")
    held, total = json.loads(Path("out/held-1.json").read_text())
    assert held < 0.51 * total
    assert distance("out", "one") < 1e-6 < distance("out", project.model)


@pytest.mark.parametrize(
    ("keys", "launcher"),
    [
        ({"nproc_per_node": 4}, "torchrun --nproc_per_node 4"),
        ({"num_processes": 1, "mixed_precision": "no"}, "accelerate launch --num_processes 1 --mixed_precision no"),
        ({"use_deepspeed": True, "zero_stage": 2}, "accelerate launch --use_deepspeed --zero_stage 2"),
        ({"accelerate_config": str(CONFIGS / "ddp.yaml")}, f"accelerate launch --config_file {CONFIGS}/ddp.yaml"),
        ({"deepspeed": str(CONFIGS / "zero3_cpu.json")}, "torchrun --nproc_per_node 1"),
    ],
)
def test_launcher_keys_are_answered_with_the_command_to_run(project, keys, launcher):
    project.recipe(**keys)
    assert answer(project) == f"{launcher} -m hfplugins run recipe.yaml".split()


def test_one_of_trls_launch_configs_is_found_by_its_name(project):
    project.recipe(accelerate_config="zero2")
    assert load_config_from_file(answer(project)[3]).deepspeed_config["zero_stage"] == 2


def test_one_process_needs_no_launcher(project):
    assert run(project.recipe(num_processes=1)).state.global_step == 4


@pytest.mark.parametrize(
    ("keys", "environment", "said"),
    [
        ({"use_cpu": False}, {"WORLD_SIZE": "2"}, "each would train alone"),
        ({"num_processes": 2}, {"ACCELERATE_MIXED_PRECISION": "no"}, "Only a launcher can apply `num_processes: 2`"),
        ({"accelerate_config": "zero3"}, {"ACCELERATE_MIXED_PRECISION": "no"}, "Only a launcher can apply"),
        ({"use_deepspeed": True}, {"ACCELERATE_MIXED_PRECISION": "no"}, "Only a launcher can apply"),
        ({"use_cpu": True}, {"ACCELERATE_USE_FSDP": "true"}, "FSDP needs GPUs"),
        ({"use_cpu": True}, {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_USE_CPU": "true"}, "turns DeepSpeed off"),
    ],
)
def test_a_back_end_that_would_silently_become_another_is_refused(project, keys, environment, said):
    project.recipe(env=environment, **keys)
    assert said in project.early_error()


@pytest.mark.launches
def test_zero3_tunes_one_cache_after_another_on_an_adapter_as_one_process_does(project):
    Path("recipes").symlink_to(ROOT / "recipes")
    run(project.recipe(use_peft=True, lora_r=2, max_steps=1, output_dir="lora"))
    write_rows("rows.jsonl", few_shot_rows(8))
    settings = {"trainer": "context_tuning", "dataset_name": "rows.jsonl", "splits": [1, 2], "max_steps": 1}
    run(project.recipe(**settings, model_name_or_path="lora", optim="sgd", learning_rate=1), ["--output_dir", "one"])
    launch(answer(project, "--accelerate_config", "recipes/accelerate/zero3_cpu.yaml"))
    assert distance("out/rows/2", "one/rows/2") < 1e-6
    assert distance("out/rows/2/base", "lora") == 0
