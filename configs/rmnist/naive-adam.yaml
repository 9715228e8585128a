extends: rmnist/naive
train: {optimizer: adam, lr: 3.0e-3}
