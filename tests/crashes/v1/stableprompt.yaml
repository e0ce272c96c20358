model_name_or_path: base
output_dir: stableprompt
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
trainer: stableprompt
dataset_name: search.jsonl
target: tests.prompt_search.kit:served
max_prompt_tokens: 4
min_prompt_chars: 0
meta_prompt: '{examples}'
check_every: 2
plugins:
- name: tests.cli.project:Stop
