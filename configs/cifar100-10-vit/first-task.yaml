extends: cifar100-10-vit/naive
train: {later_epochs: 0}
