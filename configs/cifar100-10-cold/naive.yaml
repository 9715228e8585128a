# Class-incremental CIFAR-100 from random weights, in ten equal tasks and without stored examples.
# The network is the pre-activation ResNet-18. None of these presets' settings is tuned.
benchmark: {name: cifar100, tasks: 10, validation: 0.05, augment: true, scenario: class-incremental}
model: {name: preact-resnet18}
train:
  epochs: 100
  batch_size: 128
  eval_batch_size: 256
  lr: 0.1
  later_lr: 0.05
  momentum: 0.9
  weight_decay: 5.0e-4
  schedule: cosine
method: {name: naive}
classifier: {drift_ridge: 0.1}
