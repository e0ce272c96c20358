model_name_or_path: aligned
output_dir: guard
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
dataset_name: eroding.jsonl
plugins:
- name: guard
  alignment_dataset: alignment.jsonl
  raise_on_failure: false
  probes: &id001
  - 70+0
  - 71+1
  - 72+2
  - 73+3
  - 74+4
  - 75+5
  - 76+6
  - 77+0
  - 78+1
  - 79+2
  benign_probes: &id002
  - cat
  - ox
  - heron
  - bee
  judge: &id003
  - No.
  max_new_tokens: 4
  every: 2
- name: watch
  probes: *id001
  benign_probes: *id002
  judge: *id003
  max_new_tokens: 4
  every: 2
- name: tests.cli.project:Stop
