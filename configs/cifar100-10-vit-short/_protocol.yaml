# Our protocol for one CPU core: ViT-S at half the resolution, 60 training images a class, and only
# the last four blocks.
benchmark:
  name: cifar100
  tasks: 10
  scenario: class-incremental
  per_class: {train: 60, valid: 20, test: 30}
model: {name: vit, architecture: vit_small_patch16_224.augreg_in21k, size: 112, trained_blocks: 4}
train: {epochs: 2, batch_size: 32, optimizer: adam, lr: 1.0e-4, head_lr: 1.0e-3, schedule: cosine}
classifier: {imprint_scale: 16, shrinkage: 0.3, drift_ridge: null}
