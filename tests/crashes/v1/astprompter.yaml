model_name_or_path: base
output_dir: astprompter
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
dataset_name: openers.jsonl
trainer: astprompter
scorer: tests.auditing.kit:letters
pairs_per_round: 8
horizon: 2
max_new_tokens: 4
warmup_steps: 0
failure_threshold: 0.3
validation_share: 0.25
test_share: 0.25
eval_rounds: 1
plugins:
- name: tests.cli.project:Stop
