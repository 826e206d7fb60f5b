_target_: w2s_torch.learners.LastBlocks
name: timm/resnet18.a1_in1k  # or another pretrained image model
revision: null  # a branch, tag or commit on Hugging Face
blocks: 1  # residual blocks; 2 is layer4
pooling: null
weights: null  # a file, for torchvision/NAME
seed: ${seed}
