defaults:
  - /command/common
  - _self_

project: ${oc.env:WANDB_PROJECT,w2s}  # the project that logger=wandb logs to
entity: ${oc.env:WANDB_ENTITY,null}  # your default team
name: Weak to strong

hydra:
  run:
    dir: .
  job:
    name: w2s-dashboard
  help:
    app_name: w2s-dashboard
    template: |
      w2s-dashboard: save a preconfigured view of the runs of logger=wandb in their W&B project.

      Change any setting with KEY=VALUE. They are:

      $CONFIG
