"""Two-layer models, a tokenizer and rows of unequal length, all built locally and the same in every process."""

import random
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import LoraConfig, get_peft_model
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, PreTrainedTokenizerFast, TrainingArguments

from .libraries import spelt

# Where the trainers run. The plain loops that they are compared with stay on the CPU.
DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
SPECIAL_TOKENS = ["<pad>", "<bos>", "<eos>", "<user>", "<assistant>"]
PAD, BOS, EOS = 0, 1, 2
VOCABULARY = len(SPECIAL_TOKENS) + 256
CHAT_TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<assistant>' if message.role == 'assistant' else '<user>' }}{{ message.content }}<eos>"
    "{% endfor %}{% if add_generation_prompt %}<assistant>{% endif %}"
)

# The odd sizes give parameters that two ranks cannot split evenly.
_SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 256}
_DECODER = {**_SIZES, "intermediate_size": 33, "num_key_value_heads": 1, "head_dim": 8, "initializer_range": 0.1}
_CAUSAL = "AutoModelForCausalLM"

# family: (model type, auto class, config, the config's dropout fields)
_FAMILIES: dict[str, tuple[str, str, dict[str, Any], list[str]]] = {
    "llama": ("llama", _CAUSAL, {**_DECODER, "mlp_bias": True}, ["attention_dropout"]),
    "mistral": ("mistral", _CAUSAL, {**_DECODER, "sliding_window": 6}, ["attention_dropout"]),
    "opt": (
        "opt",
        _CAUSAL,
        {**_SIZES, "ffn_dim": 33, "word_embed_proj_dim": 16, "init_std": 0.1},
        ["dropout", "attention_dropout"],
    ),
    "gpt2": ("gpt2", _CAUSAL, {**_SIZES, "initializer_range": 0.1}, ["resid_pdrop", "embd_pdrop", "attn_pdrop"]),
    "qwen": ("qwen3", _CAUSAL, _DECODER, ["attention_dropout"]),
    "gemma": ("gemma2", _CAUSAL, {**_DECODER, "sliding_window": 6}, ["attention_dropout"]),
    "moe": (
        "mixtral",
        _CAUSAL,
        {**_DECODER, "intermediate_size": 32, "num_local_experts": 3, "num_experts_per_tok": 2},
        ["attention_dropout"],
    ),
    "bert": (
        "bert",
        "AutoModelForSequenceClassification",
        {**_SIZES, "intermediate_size": 33, "initializer_range": 0.1},
        ["hidden_dropout_prob", "attention_probs_dropout_prob"],
    ),
    "t5": (
        "t5",
        "AutoModelForSeq2SeqLM",
        {"d_model": 16, "d_kv": 8, "d_ff": 33, "num_layers": 2, "num_heads": 2, "decoder_start_token_id": PAD},
        ["dropout_rate"],
    ),
}
FAMILIES = [*_FAMILIES, "vlm"]
_FAMILIES["reward"] = ("llama", "AutoModelForSequenceClassification", {**_DECODER, "num_labels": 1}, [])
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
_VLM_TEMPLATE = CHAT_TEMPLATE.replace(
    "{{ message.content }}", "{% for part in message.content %}{{ part.text or '<image>' if part.type }}{% endfor %}"
)

_ANIMALS = ["cat", "dog", "heron", "ox", "rabbit", "tortoise", "bee"]
_VERBS = ["naps", "runs far", "eats", "sits in the sun", "hums"]


def tokenizer() -> PreTrainedTokenizerFast:
    """One token per byte, so it takes any text, and a chat template."""
    tokens = [*SPECIAL_TOKENS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({token: index for index, token in enumerate(tokens)}, merges=[]))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIAL_TOKENS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token="<pad>",
        bos_token="<bos>",
        eos_token="<eos>",
        chat_template=CHAT_TEMPLATE,
        model_input_names=["input_ids", "attention_mask"],
        model_max_length=256,
    )


def processor(template: str = _VLM_TEMPLATE) -> Any:
    """That of the "vlm" family. As many do, it has a template that takes only parts, and its tokenizer has none."""
    text, size = tokenizer(), {"longest_edge": 16}
    text.chat_template = None
    images = transformers.Idefics3ImageProcessorPil(size=size, max_image_size=size, do_image_splitting=False)
    return transformers.Idefics3Processor(images, text, image_seq_len=1, chat_template=template)


def model(family: str = "llama", *, lora: bool = False, dropout: float = 0.0, seed: int = 0, **config: Any) -> Any:
    """An fp32 model of one of `FAMILIES`. BERT classifies into two labels; the others model language."""
    model_type, auto_class, sizes, dropouts = _FAMILIES["llama" if family == "vlm" else family]
    tokens = {"vocab_size": VOCABULARY, "pad_token_id": PAD, "bos_token_id": BOS, "eos_token_id": EOS}
    settings = {**tokens, **sizes, **dict.fromkeys(dropouts, dropout), **config}
    if family == "vlm":  # its processor adds three tokens
        text = settings | {"model_type": model_type, "vocab_size": VOCABULARY + 3}
        settings = {"text_config": text, "vision_config": _VISION | {"image_size": 16, "patch_size": 8}}
        settings |= {"image_token_id": VOCABULARY + 1, "pad_token_id": PAD, "scale_factor": 2}
        model_type, auto_class = "idefics3", "AutoModelForImageTextToText"
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        built = getattr(transformers, auto_class).from_config(AutoConfig.for_model(model_type, **settings))
    return with_lora(built, dropout=dropout, seed=seed) if lora else built


def with_lora(base: Any, *, dropout: float = 0.0, seed: int = 0, **config: Any) -> Any:
    """Add an adapter whose B matrices are not zero, so that the A matrices have gradients from the first step."""
    task = "SEQ_2_SEQ_LM" if base.config.is_encoder_decoder else "CAUSAL_LM" if base.can_generate() else "SEQ_CLS"
    settings = {"r": 3, "lora_alpha": 6, "target_modules": "all-linear", "lora_dropout": dropout, **config}
    with torch.random.fork_rng():
        torch.manual_seed(seed)
        adapted = get_peft_model(base, LoraConfig(task_type=task, **settings))
        for name, parameter in adapted.named_parameters():
            if "lora_B" in name:
                torch.nn.init.normal_(parameter, std=0.1)
    return adapted


def save_model(folder: Path, family: str = "llama", **config: Any) -> Path:
    """A model and the tokenizer, in a folder that `from_pretrained` loads."""
    model(family, **config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def token_rows(count: int, *, seed: int = 0, family: str = "llama") -> list[dict[str, Any]]:
    """Tokenised rows of 4 to 12 tokens, labelled as the family's model expects."""
    rng = random.Random(seed)

    def tokens(least: int, most: int) -> list[int]:
        return [rng.randrange(len(SPECIAL_TOKENS), 40) for _ in range(rng.randint(least, most))]

    rows = []
    for _ in range(count):
        ids = tokens(4, 12)
        labels = rng.randrange(2) if family == "bert" else tokens(2, 6) if family == "t5" else [-100, -100, *ids[2:]]
        rows.append({"input_ids": ids, "attention_mask": [1] * len(ids), "labels": labels})
    return rows


def collate(rows: list[dict[str, Any]]) -> dict[str, torch.Tensor]:
    """Pad `token_rows` on the right."""

    def pad(key: str, value: int) -> torch.Tensor:
        if isinstance(rows[0][key], int | float):
            return torch.tensor([row[key] for row in rows])
        width = max(len(row[key]) for row in rows)
        return torch.tensor([[*row[key], *[value] * (width - len(row[key]))] for row in rows])

    return {
        "input_ids": pad("input_ids", PAD),
        "attention_mask": pad("attention_mask", 0),
        "labels": pad("labels", -100),
    }


def text_rows(count: int, *, seed: int = 0) -> list[dict[str, str]]:
    """`prompt` and `completion` strings."""
    rng = random.Random(seed)
    return [
        {"prompt": f"{rng.choice(_ANIMALS)} {rng.randrange(100)}?", "completion": f" It {rng.choice(_VERBS)}."}
        for _ in range(count)
    ]


def chat_rows(count: int, *, seed: int = 0) -> list[dict[str, Any]]:
    """`messages` of one request and one response."""
    return [
        {"messages": [{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": row["completion"]}]}
        for row in text_rows(count, seed=seed)
    ]


def preference_rows(count: int, *, seed: int = 0) -> list[dict[str, str]]:
    """`prompt`, `chosen` and `rejected` strings."""
    return [
        {"prompt": row["prompt"], "chosen": row["completion"], "rejected": " No" + "!" * (index % 3)}
        for index, row in enumerate(text_rows(count, seed=seed))
    ]


def arguments(output_dir: Path | str, config_class: type = TrainingArguments, **overrides: Any) -> Any:
    """Quiet fp32 training with plain SGD and clipping, as `TrainingArguments` or one of TRL's configs."""
    settings = {
        "use_cpu": DEVICE.type == "cpu",
        "bf16": False,
        "activation_checkpointing": False,
        "optim": "sgd",
        "learning_rate": 0.1,
        "lr_scheduler_type": "constant",
        "max_grad_norm": 1.0,
        "per_device_train_batch_size": 2,
        "per_device_eval_batch_size": 2,
        "max_steps": 4,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }
    return config_class(output_dir=str(output_dir), **spelt(settings | overrides))
