extends: cifar100-10/adam-nscl
train: {lr: 5.0e-5}
method: {ratio: 5, decoupling: {min_cosine: 0.999, accumulate: true, forced: false}}
