# Start the same command on each node, with its own --machine_rank and the first node's --main_process_ip.
# The output folder must be on a disk that all nodes share.
compute_environment: LOCAL_MACHINE
distributed_type: MULTI_GPU
mixed_precision: "no"  # Give --bf16 or --fp16 to the command, so that the run records it.
num_machines: 2
num_processes: 8  # Over all nodes; --num_processes overrides it.
main_process_port: 29500
rdzv_backend: static
same_network: true
use_cpu: false
