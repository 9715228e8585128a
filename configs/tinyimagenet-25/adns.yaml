extends: tinyimagenet-25/naive-adam
train: {lr: 1.0e-4, later_lr: 1.0e-4, head_lr: 2.0e-3, norm_lr: 1.0e-3}
method:
  name: adns
  ratio: 20
  last_ratio: 5
  distillation: 0.8
  head_epochs: 15
  head_lr: 2.0e-3
  average_batches: true  # the authors tuned their ratios with it
