extends: [cifar100-10/adns, _as-in-sd-paper.yaml]
method: {ratio: 5, last_ratio: 5}
