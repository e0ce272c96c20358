# Teaches the rule. `python -m benchmarks.homework` adds the data, the output folder and any plugin.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0.0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]
max_steps: 30
learning_rate: 1.0e-3
per_device_train_batch_size: 8

# The fastest settings on a CPU with bf16 instructions. The adapter stays in fp32.
dtype: bfloat16
bf16: false
attn_implementation: eager
padding_free: true
max_length: null
activation_checkpointing: false

save_strategy: "no"
disable_tqdm: true
