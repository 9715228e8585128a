# TRGP with two-sided soft strengths, chosen on validation data. It is not a published method.
extends: cifar100-10-short/trgp
train: {epochs: 32, lr: 0.2, head_lr: 0.02}
method: {softness: 0.003, two_sided: true, samples: 1000, threshold: 0.9, threshold_step: 0}
