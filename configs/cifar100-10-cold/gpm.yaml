extends: cifar100-10-cold/naive
method: {name: gpm, threshold: 0.97}
