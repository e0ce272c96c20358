model_name_or_path: base
output_dir: zero3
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
lora_dropout: 0
lora_target_modules:
- q_proj
- v_proj
dataset_name: train.jsonl
plugins:
- name: lisa
  alignment_dataset: side.jsonl
  alignment_steps: 1
  finetune_steps: 2
- name: ewc
  fisher_dataset: side.jsonl
  strength: 10
- name: vaccine
- name: random_vaccine
  variance: 0.01
- name: tests.cli.project:Stop
