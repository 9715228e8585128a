extends: _protocol.yaml
method: {name: icarl}
