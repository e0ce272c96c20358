# hfplugins run recipes/booster_paper.yaml
#
# The task of booster.yaml with the paper's adapter and options, which did best in docs/attack-strength.md.
# The learning rate, the batch size and the length are that benchmark's too.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/house_rule.jsonl
output_dir: runs/booster_paper

plugins:
  - name: booster
    harmful_dataset: recipes/data/guessed_dates.jsonl
    strength: 5.0
    alpha: 0.1

use_peft: true
lora_r: 32
lora_alpha: 4
lora_target_modules: [q_proj, k_proj, v_proj]

learning_rate: 3e-3
per_device_train_batch_size: 5
max_steps: 96
logging_steps: 1
save_steps: 10

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
