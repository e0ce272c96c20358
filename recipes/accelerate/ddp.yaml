# accelerate launch --config_file recipes/accelerate/ddp.yaml -m hfplugins run recipes/lisa.yaml
#
# Every GPU holds the whole model. Set the number of GPUs with --num_processes, before -m.
# Precision, accumulation and clipping come from the recipe.
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2
distributed_type: MULTI_GPU
