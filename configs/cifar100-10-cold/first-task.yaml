extends: cifar100-10-cold/naive
method: {name: first-task}
