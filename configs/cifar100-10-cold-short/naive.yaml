extends: _protocol.yaml
train: {later_lr: 0.001}
method: {name: naive}
