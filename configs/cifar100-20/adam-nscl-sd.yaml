extends: [cifar100-20/adam-nscl, ../cifar100-10/_as-in-sd-paper.yaml]
train: {lr: 5.0e-5}
method: {ratio: 5}
