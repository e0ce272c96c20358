"""Save tiny models and record every case, with the real `trl==0.11.4`."""

import json
import os
import shutil

import numpy as np
import torch
import transformers
import trl
from peft import LoraConfig
from safetensors.numpy import save_file

from . import cases

TOKENS = {"vocab_size": cases.VOCABULARY, "pad_token_id": cases.PAD, "eos_token_id": cases.EOS, "bos_token_id": 2}


def save_models():
    torch.manual_seed(0)
    sizes = {"hidden_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2, "initializer_range": 0.3}
    llama = transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=8, **sizes, **TOKENS))
    gpt2 = transformers.GPT2LMHeadModel(transformers.GPT2Config(n_inner=8, n_positions=16, **sizes, **TOKENS))
    t5_sizes = {"d_model": 8, "d_kv": 4, "d_ff": 8, "num_layers": 1, "num_heads": 2, "decoder_start_token_id": 0}
    t5 = transformers.T5ForConditionalGeneration(transformers.T5Config(**t5_sizes, **TOKENS))
    causal = trl.AutoModelForCausalLMWithValueHead
    causal.from_pretrained(llama).save_pretrained("llama")
    causal.from_pretrained(gpt2).save_pretrained("gpt2", safe_serialization=False)
    trl.AutoModelForSeq2SeqLMWithValueHead.from_pretrained(t5).save_pretrained("t5")
    adapter = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], task_type="CAUSAL_LM", init_lora_weights=False)
    os.mkdir("lora")
    causal.from_pretrained("llama", peft_config=adapter).save_pretrained("lora")
    os.remove("lora/README.md")


def main():
    assert trl.__version__ == "0.11.4", trl.__version__
    shutil.rmtree(cases.FIXTURE, ignore_errors=True)
    cases.FIXTURE.mkdir()
    os.chdir(cases.FIXTURE)
    save_models()
    arrays = {f"{name}.outputs": cases.outputs(cases.load(trl, name), name) for name in os.listdir()}
    for name, case in cases.CASES.items():
        stats, model = cases.run(trl, case)
        numbers = sorted(key for key, value in stats[0].items() if value.ndim == 0 and not key.startswith("time/"))
        arrays[f"{name}.numbers"] = np.array([[each[key] for key in numbers] for each in stats])
        arrays |= {f"{name}.{key}": value for key, value in stats[-1].items() if value.ndim}
        arrays[f"{name}.weights"] = cases.weights(model)
    versions = {library.__name__: library.__version__ for library in (trl, transformers, torch)}
    about = {"versions": versions, "numbers": numbers, "keys": sorted(stats[0])}
    save_file(arrays, "recorded.safetensors", metadata={"about": json.dumps(about)})


if __name__ == "__main__":
    main()
