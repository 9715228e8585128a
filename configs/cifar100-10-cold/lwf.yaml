extends: cifar100-10-cold/naive
method: {name: lwf, alpha: 10}
