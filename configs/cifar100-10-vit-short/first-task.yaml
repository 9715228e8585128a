extends: cifar100-10-vit-short/naive
train: {later_epochs: 0}
