extends: _protocol.yaml
train: {lr: 2.0e-4, later_lr: 2.0e-5}
method: {name: naive}
