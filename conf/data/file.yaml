_target_: w2s_torch.sources.file.EmbeddingsFile
path: null
seed: ${seed}
n: null  # a tenth of the rows
m: null  # all that are left
n_test: null  # a quarter of the rows, at most 10,000
n_validation: null  # labeled rows to hold out from every fit
unlabeled: null  # a label that means no label, such as -1; or none
encoding: utf-8-sig
columns:  # the file's own names; null ignores one
  strong: strong
  weak: weak
  label: label
  weak_label: weak_label
  weak_votes: weak_votes  # or one column for each source, as in [rule_1,rule_2]
  weak_probs: weak_probs
  classes: classes
  split: split
  id: id
  group: group
