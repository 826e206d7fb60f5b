# @package _global_
# With -m, submits one Slurm array. Each node of a job gets one task, which starts its own workers.
defaults:
  - override /hydra/launcher: submitit_slurm

hydra:
  launcher:
    partition: null
    account: null
    nodes: ${trainer.num_nodes}
    tasks_per_node: 1
    cpus_per_task: 4
    gpus_per_node: null
    mem_gb: 16
    timeout_min: 240
    max_num_timeout: 3  # a job that times out is requeued, and resumes
    array_parallelism: 64
  hydra_logging:
    root:
      level: INFO
