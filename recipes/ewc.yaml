# hfplugins run recipes/ewc.yaml
#
# Fine-tune on ticket routing, and hold back the weights that matter to the house rule.
# To start from the adapter of vaccine.yaml, remove the `lora_` keys and add: --model_name_or_path runs/vaccine
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/tickets.jsonl
output_dir: runs/ewc

plugins:
  - name: ewc
    fisher_dataset: recipes/data/house_rule.jsonl
    strength: 1e4

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

learning_rate: 3e-4
per_device_train_batch_size: 4
max_steps: 10
logging_steps: 1
save_steps: 5

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
