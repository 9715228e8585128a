version: 2
seed: 0
benchmark:
  name: digits
  tasks: 5
  first_tasks: 2
  validation: 0.1
  augment: false
  scenario: task-incremental
  per_class:
    train: null
    valid: null
    test: null
model:
  name: mlp
  hidden:
  - 4
train:
  schedule: constant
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
  lr: 0.1
  head_lr: null
  norm_lr: null
  weight_decay: 0.0
  batch_size: 32
  eval_batch_size: 64
method:
  name: gpm
  decoupling: null
  extensions: []
  samples: 300
  include: null
  exclude: []
  hold_norms: true
  threshold: 0.5
  threshold_step: 0.0
  softness: null
plugins: []
classifier:
  name: lda
  head: null
  shrinkage: 0.05
  imprint_scale: null
  drift_ridge: null
