# hfplugins run recipes/constrained_sft.yaml
#
# Fine-tune on ticket routing, and hold the first tokens of each response near the starting model's.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/tickets.jsonl
output_dir: runs/constrained_sft

plugins:
  - name: constrained_sft
    betas: [0.5, 2, 2, 2, 2, 0.1]

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

learning_rate: 3e-4
warmup_steps: 10
per_device_train_batch_size: 4
max_steps: 20
logging_steps: 1
save_steps: 10

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
