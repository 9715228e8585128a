# Soft strengths with the distillation of lwf. It is not a published method.
extends: _protocol.yaml
method: {name: gpm, softness: 0.01, samples: 1000, lwf: {alpha: 3}}
