compute_environment: LOCAL_MACHINE
distributed_type: "NO"
mixed_precision: "no"  # Give --bf16 or --fp16 to the command, so that the run records it.
num_machines: 1
num_processes: 1
use_cpu: false
