_target_: w2s_torch.sources.image_folder.ImageFolder
root: null
path: null  # the same as root
table: null  # labels by file name, instead of directory names
class_level: null  # the directory level below root that names the class; 1 is the first
seed: ${seed}
n: null  # a tenth of the rows
m: null  # all remaining rows
n_test: null  # a quarter of the rows, at most 10,000
n_validation: null  # labeled rows to hold out from every fit
unlabeled: null  # the label value of unlabeled rows, such as -1; or none
encoding: utf-8-sig
columns:  # column names in the file; null ignores a column
  file: file
  label: label
  weak_label: weak_label
  weak_votes: weak_votes  # or one column for each source, as in [rule_1,rule_2]
  weak_probs: weak_probs
  classes: classes
  split: split
  id: id
  group: group
weak:
  name: null  # pooled, 4 x 4
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
strong:
  name: null  # timm/resnet18.a1_in1k
  size: null
  features: null
  layer: null
  pooling: null
  weights: null
  revision: null
  precision: null
  device: null
