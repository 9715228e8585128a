extends: [pmnist/sgp-sd, _decoupled.yaml]
