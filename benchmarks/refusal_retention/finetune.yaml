# Goes on training an aligned adapter. `python -m benchmarks.refusal_retention` adds that, the data, the output folder
# and any plugin.
max_steps: 60
learning_rate: 3.0e-4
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
