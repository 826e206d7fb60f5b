# @package _global_
# With -m, runs jobs in parallel on this machine, with one core for each process.
defaults:
  - override /hydra/launcher: joblib

hydra:
  launcher:
    n_jobs: ${w2s.parallel_job_count:${trainer.devices}}
    batch_size: 1
