extends: cifar100-10-vit-short/naive
method: {name: first-task}
