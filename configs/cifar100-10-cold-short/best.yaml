extends: _protocol.yaml
method: {name: gpm, softness: 0.01, samples: 1000, lwf: {alpha: 10}}
