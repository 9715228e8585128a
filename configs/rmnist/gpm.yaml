extends: rmnist/naive
method: {name: gpm, threshold: 0.97, samples: 300}
