_target_: w2s_torch.sources.choices.Preference
path: null
dataset: null  # a dataset on Hugging Face, instead of path
subset: null  # its configuration
revision: null
template: null  # forms the prompt, such as "{context} {question}"
header: null  # such as [chosen,rejected], for a file without a header row
seed: ${seed}
n: null  # a tenth of the rows
m: null  # all remaining rows
n_test: null  # a quarter of the rows, at most 10,000
n_validation: null  # labeled rows to hold out from every fit
encoding: utf-8-sig
columns:  # column names in the file; null ignores a column
  prompt: prompt  # optional
  chosen: chosen
  rejected: rejected
  weak_label: weak_label  # the word chosen or rejected
  weak_probs: weak_probs  # the probability that chosen is better
  split: split
  id: id
  group: group  # by default, rows with the same prompt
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
