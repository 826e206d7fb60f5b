# SciQ (Welbl, Liu and Gardner, 2017; CC BY-NC 3.0).
_target_: w2s_torch.sources.sciq.SciQ
root: null  # the directory of train.json, valid.json and test.json, gzipped or not
dataset: null  # a dataset on Hugging Face, instead of root
revision: null
form: binary  # the task of Burns et al. (2023); or multiple_choice
template: "Q: {question} A: {answer}"  # {support} is available too
seed: ${seed}
n: 5839  # half of the training part
m: null  # the other half
n_test: null  # the official test part
n_validation: null  # rows of the official validation part, or all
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
