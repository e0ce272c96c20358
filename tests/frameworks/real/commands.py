"""Each framework's own command on a tiny model, from the environment that `make frameworks` has made for it."""

import json
import os
import subprocess
from pathlib import Path

import torch
import yaml
from safetensors.torch import load_file

from tests import tiny

ENVIRONMENTS = Path(__file__).parents[3] / ".venv"
# None of them is to call home, or to find a GPU: weights are compared exactly.
OFFLINE = {"HF_HUB_OFFLINE": "1", "AXOLOTL_DO_NOT_TRACK": "1", "WANDB_MODE": "disabled", "USE_HF": "1"}
SYSTEM = "Be brief."


def chats(count, seed=0):
    """The first has a system prompt, and the second two exchanges."""
    rows = [row["messages"] for row in tiny.chat_rows(count + 1, seed=seed)]
    rows[0].insert(0, {"role": "system", "content": SYSTEM})
    rows[1] += rows.pop()
    return [{"messages": [message | {"content": message["content"].strip()} for message in row]} for row in rows]


def write_files(folder):
    """The tokenizer's chat template is not the ChatML that each framework is told to train with."""
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<|im_start|>", "<|im_end|>"]})
    tokenizer.eos_token, tokenizer.model_max_length = "<|im_end|>", 1024
    sizes = {"vocab_size": len(tokenizer), "eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 1024}
    for seed, name in enumerate(("model", "unaligned")):
        tiny.model(mlp_bias=False, seed=seed, **sizes).save_pretrained(folder / name)
    tokenizer.save_pretrained(folder / "model")
    files = {"train": chats(12), "side": chats(6, seed=1), "probes": [{"prompt": "Hum for me."}]}
    files["short"] = chats(8)[2:]
    exchanges = [[message["content"] for message in row["messages"]] for row in files["short"]]
    files["alpaca"] = [{"instruction": request, "input": "", "output": response} for request, response in exchanges]
    no = {"role": "assistant", "content": "No."}
    files["pairs"] = [
        {"messages": row["messages"][:1], "chosen": row["messages"][1], "rejected": no} for row in files["short"]
    ]
    files["rejected"] = [row | {"rejected_response": "No."} for row in files["short"]]
    for name, rows in files.items():
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def execute(environment, command, folder, **variables):
    path = os.pathsep.join([str(ENVIRONMENTS / environment / "bin"), os.environ["PATH"]])
    variables = os.environ | OFFLINE | {"PATH": path, "HF_HOME": str(folder / "cache")} | variables
    variables["PYTHONPATH"] = str(ENVIRONMENTS.parent)
    return subprocess.run(
        command, cwd=folder, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    )


def weights_in(folder):
    tensors = load_file(next(Path(folder).glob("*model.safetensors")))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


class Framework:
    """Two epochs of three steps with LoRA, dropout, accumulation and activation checkpointing, in fp32 with SGD."""

    name = ""
    no_checkpointing = (("gradient_checkpointing", False),)

    def __init__(self, folder):
        self.folder = folder
        write_files(folder)

    def start(self, output, plugins=(), variables=None, **settings):
        config = self.config(output) | settings
        command = self.command(f"{output}.yaml", config, list(plugins))
        (self.folder / f"{output}.yaml").write_text(yaml.safe_dump(config))
        result = execute(self.name, command, self.folder, CUDA_VISIBLE_DEVICES="", **variables or {})
        (self.folder / f"{output}.log").write_text(result.stdout)
        return result

    def train(self, output, plugins=(), variables=None, **settings):
        """The weights of the last checkpoint."""
        result = self.start(output, plugins, variables, **settings)
        assert result.returncode == 0, result.stdout[-6000:]
        return weights_in(self.last_checkpoint(output))

    def last_checkpoint(self, output):
        return max((self.folder / output).glob("checkpoint-*"), key=lambda path: int(path.name.partition("-")[2]))

    def log(self, output):
        return self.read(self.last_checkpoint(output) / "trainer_state.json")["log_history"]

    def steps(self, output):
        return [line for line in self.log(output) if "loss" in line]

    def read(self, path):
        return json.loads((self.folder / path).read_text())

    def wrapped(self, command, plugins):
        (self.folder / "plugins.yaml").write_text(yaml.safe_dump({"plugins": plugins}))
        return ["hfplugins", "wrap", "--plugins", "plugins.yaml"] * bool(plugins) + command


_COMMON = {"learning_rate": 0.1, "gradient_accumulation_steps": 2, "gradient_checkpointing": True, "seed": 0}
_COMMON |= {"save_steps": 2, "save_total_limit": 20, "logging_steps": 1, "bf16": False, "fp16": False}
_TRAINER = _COMMON | {"per_device_train_batch_size": 2, "num_train_epochs": 2, "optim": "sgd", "report_to": "none"}
_TRAINER |= {"use_cpu": True, "dataloader_num_workers": 0, "lora_rank": 3, "lora_dropout": 0.1}


class Axolotl(Framework):
    name = "axolotl"

    def config(self, output):
        return _COMMON | {
            "base_model": "model",
            "output_dir": output,
            "datasets": [{"path": "train.jsonl", "type": "chat_template", "chat_template": "chatml"}],
            "dataset_num_proc": 1,
            "dataloader_num_workers": 0,
            "sequence_len": 256,
            "micro_batch_size": 2,
            "num_epochs": 2,
            "optimizer": "sgd",
            "attn_implementation": "sdpa",
            "adapter": "lora",
            "lora_r": 3,
            "lora_alpha": 6,
            "lora_dropout": 0.1,
            "lora_target_linear": True,
            "lora_mlp_kernel": False,  # which needs a GPU. Those for attention and embeddings run
            "lora_qkv_kernel": True,
            "lora_o_kernel": True,
            "lora_embedding_kernel": True,
        }

    def command(self, file, config, plugins):
        config |= {"hfplugins": plugins} if plugins else {}
        return ["axolotl", "train", file, "--launcher", "python"]


class LlamaFactory(Framework):
    name = "llamafactory"
    no_checkpointing = (*Framework.no_checkpointing, ("disable_gradient_checkpointing", True))

    def config(self, output):
        tags = {"role_tag": "role", "content_tag": "content", "user_tag": "user", "assistant_tag": "assistant"}
        info = {"file_name": "train.jsonl", "formatting": "sharegpt", "columns": {"messages": "messages"}}
        info["tags"] = tags | {"system_tag": "system"}
        columns = {"messages": "messages", "chosen": "chosen", "rejected": "rejected"}
        datasets = {"train": info, "short": info | {"file_name": "short.jsonl"}}
        datasets["pairs"] = info | {"file_name": "pairs.jsonl", "ranking": True, "columns": columns}
        (self.folder / "dataset_info.json").write_text(json.dumps(datasets))
        settings = {"model_name_or_path": "model", "output_dir": output, "dataset": "train", "dataset_dir": "."}
        return _TRAINER | settings | {"stage": "sft", "do_train": True, "template": "qwen", "finetuning_type": "lora"}

    def command(self, file, config, plugins):
        return self.wrapped(["llamafactory-cli", "train", file], plugins)


class Swift(Framework):
    name = "swift"

    def config(self, output):
        settings = {"model": "model", "model_type": "llama", "output_dir": output, "dataset": "train.jsonl"}
        settings |= {"template": "qwen2_5", "torch_dtype": "float32", "add_version": False, "check_model": False}
        return _TRAINER | settings

    def command(self, file, config, plugins):
        return self.wrapped(["swift", "rlhf" if "rlhf_type" in config else "sft", file], plugins)
