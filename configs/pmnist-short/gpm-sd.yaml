extends: [pmnist/gpm-sd, _decoupled.yaml]
# The tolerance is the one that the recorded results ran with.
method: {decoupling: {min_cosine: 0.999}}
