# hfplugins run recipes/context_tuning.yaml
#
# Turn half of the routed tickets into a tuned cache, and score it on the other half.
# For your own rows of `input`, `output` and `options`, add: --dataset_name rows.jsonl
trainer: context_tuning
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/teams.jsonl
output_dir: runs/context_tuning
input_template: "Ticket: {input}"
output_separator: "\nTeam: "
example_separator: "\n\n"

# Small, for a CPU. The defaults are 200 steps at 1e-3.
num_train_epochs: 20
learning_rate: 5e-3
