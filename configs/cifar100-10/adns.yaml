extends: cifar100-10/naive-adam
train: {lr: 2.0e-4, later_lr: 1.0e-4, head_lr: 2.0e-3, norm_lr: 1.0e-3}
method:
  name: adns
  ratio: 160
  last_ratio: 150
  distillation: 0.5
  head_epochs: 10
  head_lr: 2.0e-3
  average_batches: true  # the authors tuned their ratios with it
