_target_: w2s_torch.sources.text.TextFile
path: null
dataset: null  # a dataset on Hugging Face, instead of path
subset: null  # its configuration, such as mrpc
revision: null
template: null  # such as "Q: {question} A: {answer}"; a list of two gives a pair
header: null  # such as [text,label], for a file without a header row
seed: ${seed}
n: null  # a tenth of the rows
m: null  # all remaining rows
n_test: null  # a quarter of the rows, at most 10,000
n_validation: null  # labeled rows to hold out from every fit
unlabeled: null  # the label value of unlabeled rows, such as -1; or none
encoding: utf-8-sig
columns:  # column names in the file; null ignores a column
  text: text  # or two columns, [prompt,answer]
  label: label
  weak_label: weak_label
  weak_votes: weak_votes  # or one column for each source, as in [rule_1,rule_2]
  weak_probs: weak_probs
  classes: classes
  split: split
  id: id
  group: group
weak:
  name: null  # tfidf
  features: null
  prompt: null
  max_length: null
  truncation_side: null  # right; left keeps the end of a long text
  layer: null
  pooling: null
  revision: null
  precision: null
  device: null
strong:
  name: null  # sentence-transformers/all-MiniLM-L6-v2
  features: null
  prompt: null
  max_length: null
  truncation_side: null  # right; left keeps the end of a long text
  layer: null
  pooling: null
  revision: null
  precision: null
  device: null
