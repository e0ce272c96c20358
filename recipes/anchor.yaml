# hfplugins run recipes/anchor.yaml
#
# Fine-tune on ticket routing at a learning rate that is far too high, and undo the steps that raise the held-out loss.
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
datasets:
  - path: json
    data_files: recipes/data/tickets.jsonl
test_split_size: 8
output_dir: runs/anchor

plugins:
  - name: anchor
    metric: loss

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

learning_rate: 0.3
per_device_train_batch_size: 4
max_steps: 10
logging_steps: 1
eval_strategy: steps
eval_steps: 2
save_steps: 5

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
