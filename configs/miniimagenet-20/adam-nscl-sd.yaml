extends: [miniimagenet-20/adam-nscl, ../cifar100-10/_as-in-sd-paper.yaml]
method: {ratio: 5}
