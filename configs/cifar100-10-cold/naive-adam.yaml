extends: cifar100-10-cold/naive
train: {optimizer: adam, momentum: 0, lr: 1.0e-3, later_lr: 5.0e-4}
