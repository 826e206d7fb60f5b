_target_: w2s_torch.learners.LastBlocks
name: sentence-transformers/all-MiniLM-L6-v2  # or another pretrained text model
revision: null  # a branch, tag or commit on Hugging Face
blocks: 1
pooling: null  # mean, max, cls or last
seed: ${seed}
