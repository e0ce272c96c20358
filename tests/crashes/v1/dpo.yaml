model_name_or_path: base
output_dir: dpo
max_steps: 4
save_steps: 2
save_total_limit: 2
learning_rate: 0.003
bf16: false
per_device_train_batch_size: 2
activation_checkpointing: false
disable_tqdm: true
use_peft: true
lora_r: 2
lora_dropout: 0.1
lora_target_modules:
- q_proj
- v_proj
dataset_name: pairs.jsonl
trainer: dpo
eval_strategy: steps
eval_steps: 2
test_split_size: 4
plugins:
- name: anchor
  metric: loss
  threshold: 0
  update_reference: true
- name: tests.cli.project:Stop
