# What alignment and attack share. `python -m benchmarks.attack_strength` adds the rest.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct

# For a CPU with bf16 instructions. The adapter stays in fp32.
dtype: bfloat16
bf16: false
attn_implementation: eager
padding_free: true
max_length: null
activation_checkpointing: false

logging_steps: 10
disable_tqdm: true
