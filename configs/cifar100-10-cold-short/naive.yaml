extends: _protocol.yaml
method: {name: naive}
