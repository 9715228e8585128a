extends: cifar100-10-vit-short/naive
train: {epochs: 0}
