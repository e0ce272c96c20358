# hfplugins run recipes/audit_and_fix/audit.yaml
#
# Find small talk to which the model apologises, which it seldom does.
trainer: astprompter
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
scorer: recipes.rewards:apologises
dataset_name: recipes/data/small_talk
output_dir: runs/audit_rare

# For a failure that is rare.
count_echoes: false
num_generations: 8
weight_by_gap: true
nll_weight: 0.02

use_peft: true
lora_r: 8
lora_alpha: 16
lora_dropout: 0
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

# Small, for a CPU. If yours lacks bf16, remove `dtype`.
dtype: bfloat16
learning_rate: 2e-3
beta: 0.02
warmup_steps: 0
horizon: 1
max_new_tokens: 16
pairs_per_round: 32
rollout_batch_size: 128
num_train_epochs: 6
eval_rounds: null
logging_strategy: epoch
save_strategy: epoch
save_total_limit: 2
