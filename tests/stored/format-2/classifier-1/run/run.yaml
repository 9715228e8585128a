version: 2
seed: 0
benchmark:
  name: cifar100
  tasks: 10
  first_tasks: 2
  validation: 0.05
  augment: false
  scenario: class-incremental
  per_class:
    train: 10
    valid: 2
    test: 2
model:
  name: reduced-resnet18
  width: 1
  batch_statistics: false
train:
  schedule: cosine
  milestones:
  - 30
  - 60
  patience: 6
  decay: 0.5
  min_lr: 1.0e-05
  keep: last
  later_lr: null
  epochs: 1
  optimizer: sgd
  lr: 0.05
  head_lr: null
  norm_lr: null
  weight_decay: 0.0
  batch_size: 64
  eval_batch_size: 64
method:
  name: naive
plugins: []
classifier:
  name: lda
  head: null
  shrinkage: 0.05
  imprint_scale: null
  drift_ridge: null
