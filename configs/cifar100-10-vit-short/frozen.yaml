extends: _protocol.yaml
method: {name: frozen}
