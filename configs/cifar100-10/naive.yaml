# CIFAR-100 in ten tasks, as in the GPM paper.
benchmark: {name: cifar100, tasks: 10, validation: 0.05}
model: {name: alexnet, batch_statistics: true}
train:
  epochs: 200
  batch_size: 64
  lr: 0.01
  schedule: plateau
  patience: 6
  decay: 0.5
  min_lr: 1.0e-5
  keep: best
method: {name: naive}
