extends: _protocol.yaml
method: {name: lwf, alpha: 10}
