extends: _protocol.yaml
train: {lr: 2.0e-4, later_lr: 1.0e-4}
method: {name: gpm, threshold: 0.95}
