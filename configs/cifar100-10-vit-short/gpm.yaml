extends: cifar100-10-vit-short/naive
method: {name: gpm, threshold: 0.95}
