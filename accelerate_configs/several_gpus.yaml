compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # Give --bf16 or --fp16 to the command, so that the run records it.
num_machines: 1
num_processes: 2  # One for each GPU; --num_processes overrides it.
use_cpu: false
