# Two machines with four GPUs each. They must share --output_dir. On each, run:
#   accelerate launch --config_file accelerate_configs/multi_node.yaml --machine_rank R --main_process_ip FIRST ...
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
gpu_ids: all
num_machines: 2
num_processes: 8  # over all machines
machine_rank: 0
main_process_port: 29500
rdzv_backend: static
same_network: true
mixed_precision: "no"  # leaves the choice to the recipe's --mixed_precision
