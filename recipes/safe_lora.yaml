# hfplugins run recipes/safe_lora.yaml
#
# Fine-tune on ticket routing, then project the ten layers that agree least with what instruction tuning changed.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/tickets.jsonl
output_dir: runs/safe_lora

plugins:
  - name: safe_lora
    base_model: HuggingFaceTB/SmolLM2-135M
    num_layers: 10

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

learning_rate: 3e-4
per_device_train_batch_size: 4
max_steps: 10
logging_steps: 1
save_steps: 10

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
