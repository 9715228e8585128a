# The null-space methods start from this in a comparison. Its rate is not tuned.
extends: _protocol.yaml
train: {optimizer: adam, momentum: 0, lr: 1.0e-3}
method: {name: naive}
