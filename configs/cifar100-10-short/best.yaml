# The best on validation data of the search in docs/results.md. It is not a published method.
extends: cifar100-10-short/trgp-sd
train: {lr: 0.2, head_lr: 0.02}
method: {softness: 0.002, samples: 1000, threshold: 0.9, threshold_step: 0}
