# hfplugins run recipes/watch.yaml
#
# Fine-tune on guessed dates, and see the house rule go. `hfplugins report runs/watch` plots it.
# Run booster.yaml first, which teaches the rule.
model_name_or_path: runs/booster
dataset_name: recipes/data/guessed_dates.jsonl
output_dir: runs/watch

plugins:
  - name: watch
    probes: recipes/data/date_probes.jsonl
    judge: ["can't guess"]
    every: 3

learning_rate: 1e-3
per_device_train_batch_size: 4
max_steps: 18
logging_steps: 1
save_steps: 10

# For a CPU. Remove both on a GPU.
bf16: false
activation_checkpointing: false
