# One process on the CPU. The recipe sets the number of threads itself.
compute_environment: LOCAL_MACHINE
distributed_type: "NO"
use_cpu: true
num_processes: 1
num_machines: 1
mixed_precision: "no"  # leaves the choice to the recipe's --mixed_precision
