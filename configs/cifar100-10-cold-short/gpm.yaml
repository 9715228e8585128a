extends: _protocol.yaml
train: {later_lr: 0.005}
method: {name: gpm, threshold: 0.97}
