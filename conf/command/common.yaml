# @package _global_
defaults:
  - _self_

hydra:
  run:
    dir: ${w2s.if_primary:outputs/${now:%Y-%m-%d}/${now:%H-%M-%S-%f},.}
  output_subdir: null  # a job publishes .hydra/ together with its results
  job_logging:
    root:
      level: WARNING
      handlers: [console]
    handlers:
      file:
        delay: true
  help:
    template: |
      ${hydra.help.header}

      Choose with GROUP=OPTION:

      $APP_CONFIG_GROUPS
      Change any setting with KEY=VALUE. With the choices made so far, they are:

      $CONFIG
      -m KEY=A,B,… sweeps. --hydra-help lists Hydra's own flags.
