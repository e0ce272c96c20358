# hfplugins run recipes/ppo.yaml
#
# Teach a support bot to answer briefly. The reward is the function in recipes/rewards.py.
trainer: ppo
model_name_or_path: HuggingFaceTB/SmolLM2-135M-Instruct
dataset_name: recipes/data/house_rule.jsonl
output_dir: runs/ppo
reward_funcs: [recipes.rewards:brevity]

use_peft: true
lora_r: 8
lora_alpha: 16
lora_target_modules: [q_proj, k_proj, v_proj, o_proj]

learning_rate: 1e-3
init_kl_coef: 0.05
batch_size: 8
mini_batch_size: 4
ppo_epochs: 2
generation_kwargs: {max_new_tokens: 32}
max_steps: 10
save_steps: 5
