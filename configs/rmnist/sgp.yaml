extends: rmnist/gpm
method: {name: sgp}
