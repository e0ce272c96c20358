# accelerate launch --config_file recipes/accelerate/zero3_cpu.yaml -m hfplugins run recipes/lisa.yaml
#
# ZeRO-3 over two processes with no GPU, to try a recipe before it goes to a cluster. Launch it from the
# checkout's root. DeepSpeed compiles one operator on first use, with g++ and ninja from PATH.
#
# Leave accelerate's own `use_cpu` unset: it turns DeepSpeed off.
compute_environment: LOCAL_MACHINE
num_machines: 1
num_processes: 2
distributed_type: DEEPSPEED
deepspeed_config:
  # Its persistence threshold of 0 shards even the smallest weights, as a large model's would be.
  deepspeed_config_file: recipes/accelerate/zero3_cpu.json
  zero3_init_flag: true
