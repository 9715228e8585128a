# No such setting is published.
extends: cifar100-10-vit/naive
method: {name: gpm, threshold: 0.95}
