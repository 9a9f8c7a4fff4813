# One GPU: the first of CUDA_VISIBLE_DEVICES, which `gpu_ids: all` leaves as it is.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: false
gpu_ids: all
num_processes: 1
num_machines: 1
mixed_precision: "no"  # leaves the choice to the recipe's --mixed_precision
