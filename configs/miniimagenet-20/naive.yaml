# MiniImageNet in twenty tasks, as in the TRGP paper.
benchmark: {name: miniimagenet, tasks: 20, validation: 0.02}
model: {name: reduced-resnet18, batch_statistics: true}
train:
  epochs: 200
  batch_size: 64
  lr: 0.1
  schedule: plateau
  patience: 5
  decay: 0.3333333333333333
  min_lr: 1.0e-3
  keep: best
method: {name: naive}
