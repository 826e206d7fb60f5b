defaults:
  - /command/common
  - _self_

runs: null  # a sweep's directory, or any directory with runs below it
overwrite: false  # replace files that are not unmodified outputs of this command

hydra:
  run:
    dir: .
  job:
    name: w2s-report
  help:
    app_name: w2s-report
    template: |
      w2s-report: summarize the runs below a directory in its report.html and runs.parquet.

        w2s-report runs=DIRECTORY
