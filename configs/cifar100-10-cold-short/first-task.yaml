extends: _protocol.yaml
method: {name: first-task}
