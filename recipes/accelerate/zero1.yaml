# accelerate launch --config_file recipes/accelerate/zero1.yaml -m hfplugins run recipes/lisa.yaml
#
# Shards the optimizer state. Set the number of GPUs with --num_processes, before -m.
# Precision, accumulation and clipping come from the recipe.
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2
distributed_type: DEEPSPEED
deepspeed_config:
  zero_stage: 1
