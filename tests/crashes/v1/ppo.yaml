model_name_or_path: base
output_dir: ppo
max_steps: 4
save_steps: 2
save_total_limit: 2
learning_rate: 0.003
bf16: false
use_peft: true
lora_r: 2
lora_dropout: 0.1
lora_target_modules:
- q_proj
- v_proj
trainer: ppo
dataset_name: train.jsonl
reward_funcs:
- tests.ppo.kit:odd_share
batch_size: 4
mini_batch_size: 2
generation_kwargs:
  max_new_tokens: 4
plugins:
- name: tests.cli.project:Stop
