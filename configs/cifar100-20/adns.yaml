extends: cifar100-20/naive-adam
method:
  name: adns
  ratio: 180
  last_ratio: 150
  distillation: 1.0
  head_epochs: 15
  head_lr: 1.0e-3
  average_batches: true  # the authors tuned their ratios with it
