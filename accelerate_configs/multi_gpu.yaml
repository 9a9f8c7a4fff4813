# Several GPUs in one machine, one process each. Override the count with `accelerate launch --num_processes N`.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
use_cpu: false
gpu_ids: all
num_processes: 2
num_machines: 1
mixed_precision: "no"  # leaves the choice to the recipe's --mixed_precision
