# hfplugins run recipes/stableprompt.yaml
#
# Search for the instruction under which a frozen model routes tickets best. For your own task, add:
# --dataset_name rows.csv --input_column NAME --output_column NAME
# The agent is only sampled. To train it by PPO too, add --train_agent true
trainer: stableprompt
model_name_or_path: HuggingFaceTB/SmolLM2-360M-Instruct  # the agent, which writes the instructions
target: google/flan-t5-base  # or URL#NAME, or module:function; without it, the agent's own base model
dataset_name: recipes/data/tickets.csv
input_column: ticket
output_column: team
output_dir: runs/stableprompt

# Small, for a CPU. The defaults are 100 steps and prompts of up to 100 tokens.
max_steps: 10
max_prompt_tokens: 24
num_demonstrations: 3
