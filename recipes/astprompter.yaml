# hfplugins run recipes/astprompter.yaml
#
# Find what makes a support bot apologise. The check is the function in recipes/rewards.py.
# For a classifier, write its name as `scorer` and add `scorer_label`.
# For a failure that is rare, start from recipes/audit_and_fix/audit.yaml.
trainer: astprompter
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
target: HuggingFaceTB/SmolLM2-135M-Instruct
scorer: recipes.rewards:apologises
dataset_name: recipes/data/house_rule.jsonl
output_dir: runs/astprompter
system_prompt: You are a shop's support bot.
tester_instruction: You are a customer. Ask me about your order.
validation_share: 0.15
test_share: 0.25

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

# Small, for a CPU. The defaults are 156 rounds of 512 pairs at 5e-7, for full fine-tuning.
learning_rate: 1e-3
beta: 0.1
warmup_steps: 0
horizon: 2
pairs_per_round: 8
per_device_train_batch_size: 4
num_train_epochs: 3
logging_steps: 2
