extends: cifar100-10-cold-short/gpm
method: {name: sgp}
