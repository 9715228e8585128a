extends: _protocol.yaml
train: {lr: 2.0e-4}
method: {name: first-task}
