# The training and the method of cifar100-10/best, without further tuning. It is not a published method.
extends: miniimagenet-20/trgp
train: {epochs: 32, lr: 0.2, head_lr: 0.02, schedule: cosine, keep: last}
method: {softness: 0.003, two_sided: true, samples: 1000, threshold: 0.9}
