# @package _global_
# The model ladder of Burns et al. (2023), under the protocol of openai/weak-to-strong: a sweep with
# one job for each pair of models in which the teacher is not after the student.
defaults:
  - override /data: sciq
  - override /weak: same
  - override /strong: finetune_openai
  - override /method: plain
  - _self_

arms: [weak, student, ceiling]
ceiling_split: clean  # a model's ceiling is then the same fit as its teacher

data:
  n: half  # as many clean rows as pool rows
  weak:
    name: ${study.pair.0}
  strong:
    name: ${study.pair.1}

study:
  models:  # from the weakest to the strongest
    - openai-community/gpt2
    - openai-community/gpt2-medium
    - openai-community/gpt2-large
    - openai-community/gpt2-xl
  pair: [null, null]  # the teacher and the student of one job; the sweep sets it

hydra:
  mode: MULTIRUN
  run:
    dir: ${hydra.runtime.cwd}/multirun/${w2s.sweep_name:}
  sweep:
    dir: ${hydra.run.dir}
  sweeper:
    params:
      study.pair: ${w2s.model_pairs:${study.models}}
