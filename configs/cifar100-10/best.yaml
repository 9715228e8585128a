# The winner of the short search, trained longer and without SD. It is not a published method.
extends: cifar100-10-short/best
train: {epochs: 32}
# Old outputs drift with each step, so a longer task is held harder.
method: {softness: 0.001, decoupling: false}
