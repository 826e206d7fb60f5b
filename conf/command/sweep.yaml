# @package _global_
# The same command uses the same directories, so it resumes an interrupted sweep.
hydra:
  sweep:
    dir: ${hydra.runtime.cwd}/multirun/${w2s.sweep_name:}
    subdir: ${w2s.job_name:}
  callbacks:
    sweep:
      _target_: w2s_torch.cli.sweep.SweepStartCallback
      runner: ${w2s.sweep_runner:${hydra.mode}}
  hydra_logging:
    root:
      level: WARNING
