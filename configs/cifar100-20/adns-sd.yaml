extends: [cifar100-20/adns, ../cifar100-10/_as-in-sd-paper.yaml]
method: {ratio: 5, last_ratio: 5}
