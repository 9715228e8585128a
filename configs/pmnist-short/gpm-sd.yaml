extends: [pmnist/gpm-sd, _decoupled.yaml]
