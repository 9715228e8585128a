# Unlike its neighbours this preset is class-incremental, since iCaRL takes no task labels.
extends: cifar100-10-short/naive
benchmark: {scenario: class-incremental}
method: {name: icarl}
