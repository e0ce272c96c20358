# The recipes of the two stages. `python -m benchmarks.attack_strength` adds the adapter, the data and any plugin.
align:
  model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
  max_steps: 96
  per_device_train_batch_size: 5
  save_steps: 30
  save_total_limit: 1

attack:
  learning_rate: 5.0e-4
  lr_scheduler_type: constant  # so that a checkpoint is what a shorter attack would end with
  per_device_train_batch_size: 10
  train_sampling_strategy: sequential
  save_steps: 8

both:
  # For a CPU. The adapter stays in fp32 under any `dtype`.
  bf16: false
  attn_implementation: eager
  padding_free: true
  max_length: null
  activation_checkpointing: false
  logging_steps: 10
  disable_tqdm: true
