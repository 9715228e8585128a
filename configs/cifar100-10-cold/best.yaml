# Soft strengths with the distillation of lwf. It is not a published method.
extends: cifar100-10-cold/naive
method: {name: gpm, softness: 0.01, samples: 1000, lwf: {alpha: 3}}
