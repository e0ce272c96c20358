model_name_or_path: base
output_dir: context_tuning
max_steps: 4
save_steps: 2
save_total_limit: 2
learning_rate: 0.003
bf16: false
per_device_train_batch_size: 2
activation_checkpointing: false
disable_tqdm: true
trainer: context_tuning
dataset_name: task.jsonl
save_strategy: steps
plugins:
- name: tests.cli.project:Stop
