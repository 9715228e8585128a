extends: _protocol.yaml
method: {name: gpm, threshold: 0.97}
