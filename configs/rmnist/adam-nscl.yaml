# No such setting is published. The floor and the later rate are the best for Adam-NSCL on
# validation data, of floors from 1e-6 to 3e-3 and rates from 0.003 to 0.3.
extends: rmnist/naive-adam
train: {later_lr: 3.0e-2}
method: {name: adam-nscl, floor: 1.0e-3}
