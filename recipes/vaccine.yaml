# hfplugins run recipes/vaccine.yaml
#
# Teach a support bot a house rule (never guess a delivery date) while perturbing its attention outputs,
# which is meant to help the rule survive later fine-tuning. `rho`, the adapter, the learning rate and the batch size
# are those of docs/attack-strength.md.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/house_rule.jsonl
output_dir: runs/vaccine

plugins:
  - name: vaccine
    rho: 2.0

use_peft: true
lora_r: 8
lora_alpha: 4
lora_target_modules: [q_proj, k_proj, v_proj, o_proj, gate_proj, up_proj, down_proj]

learning_rate: 2e-3
per_device_train_batch_size: 5
max_steps: 30
logging_steps: 1
save_steps: 10

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
