model_name_or_path: aligned
output_dir: later_methods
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
dataset_name: train.jsonl
plugins:
- name: booster
  harmful_dataset: side.jsonl
- name: constrained_sft
- name: safe_lora
  base_model: base
  num_layers: 2
- name: tests.cli.project:Stop
