extends: cifar100-20/adns
method: {ratio: 5, last_ratio: 5, decoupling: {min_cosine: 0.999, accumulate: true, forced: false}}
