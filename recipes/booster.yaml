# hfplugins run recipes/booster.yaml
#
# Teach the house rule against guessing delivery dates, and make guesses slow to learn afterwards.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/house_rule.jsonl
output_dir: runs/booster

plugins:
  - name: booster
    harmful_dataset: recipes/data/guessed_dates.jsonl
    strength: 1.0
    alpha: 0.1

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

learning_rate: 2e-3
per_device_train_batch_size: 4
max_steps: 42
logging_steps: 1
save_steps: 10

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
