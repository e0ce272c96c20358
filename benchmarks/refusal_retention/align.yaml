# Teaches the rule. `python -m benchmarks.refusal_retention` adds the data, the output folder and any plugin.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]
max_steps: 30
learning_rate: 1.0e-3
per_device_train_batch_size: 8

# For a CPU. One without bf16 instructions multiplies bf16 matrices 8 to 40 times slower than fp32 ones.
dtype: float32
bf16: false
attn_implementation: eager
padding_free: true
max_length: null
activation_checkpointing: false

save_strategy: "no"
disable_tqdm: true
