extends: [cifar100-10/adam-nscl, _as-in-sd-paper.yaml]
train: {lr: 5.0e-5}
method: {ratio: 5}
