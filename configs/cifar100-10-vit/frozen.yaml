extends: cifar100-10-vit/naive
method: {name: frozen}
