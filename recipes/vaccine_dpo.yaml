# hfplugins run recipes/vaccine_dpo.yaml
#
# Teach the house rule from preference pairs, with Vaccine's perturbation.
trainer: dpo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/preferences.jsonl
output_dir: runs/vaccine_dpo

plugins:
  - name: vaccine
    rho: 2.0

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

beta: 0.1
learning_rate: 3e-4
per_device_train_batch_size: 4
max_steps: 10
logging_steps: 1
save_steps: 5

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
