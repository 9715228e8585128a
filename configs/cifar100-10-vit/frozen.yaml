extends: cifar100-10-vit/naive
train: {epochs: 0}
