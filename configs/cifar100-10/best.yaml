# TRGP with soft strengths, which is not a published method.
extends: cifar100-10-short/trgp
train: {epochs: 32, lr: 0.2, head_lr: 0.02}
# Old outputs drift with each step, so the softness is half that of the short preset.
method: {softness: 0.001, samples: 1000, threshold: 0.9, threshold_step: 0}
