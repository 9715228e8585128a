extends: rmnist/gpm
method: {name: trgp, trust: 0.2}
