# Train on the prompts that the audit found, with corrected replies. loop.py writes those rows, and then runs this.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: runs/audit_and_fix/found/corrected.jsonl
output_dir: runs/audit_and_fix/fixed

plugins:
  - name: retain

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

learning_rate: 1e-3
per_device_train_batch_size: 8
num_train_epochs: 2
logging_steps: 5
save_steps: 10
save_total_limit: 2

# For a CPU. Remove them on a GPU. The loop adds the audit's `dtype`.
bf16: false
activation_checkpointing: false
