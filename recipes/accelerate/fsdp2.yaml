# accelerate launch --config_file recipes/accelerate/fsdp2.yaml -m hfplugins run recipes/lisa.yaml
#
# Shards the optimizer state, gradients and weights. It needs GPUs.
# Set the number of GPUs with --num_processes, before -m.
# Precision, accumulation and clipping come from the recipe.
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2
distributed_type: FSDP
fsdp_config:
  fsdp_version: 2
  fsdp_auto_wrap_policy: TRANSFORMER_BASED_WRAP
  fsdp_reshard_after_forward: true
  fsdp_state_dict_type: FULL_STATE_DICT
