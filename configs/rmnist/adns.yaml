extends: rmnist/adam-nscl
method: {name: adns, ratio: 20, last_ratio: 10, head_epochs: 2, head_lr: 0.1}
