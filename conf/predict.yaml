defaults:
  - /command/common
  - _self_

model: null  # a run's directory
input: null  # an embeddings file, a table of texts, or a directory of images
output: labelled.parquet  # or .csv, .jsonl
overwrite: false  # replace files that are not unmodified outputs of this command
save_probs: false
columns:  # the input's own names, if they are not those that the student was trained on
  strong: null
  text: null
  file: null
  prompt: null
  choices: null  # a column of lists, or several columns
  id: null
header: null  # such as [text], for a file that has none
encoding: utf-8-sig
encoder: null  # the pretrained model's directory or weights, if they have moved

hydra:
  run:
    dir: .
  job:
    name: w2s-predict
  help:
    app_name: w2s-predict
    template: |
      w2s-predict: label new embeddings, images or texts with a saved student.

        w2s-predict model=RUN_DIRECTORY input=FILE output=FILE.parquet

      Change any setting with KEY=VALUE. They are:

      $CONFIG
