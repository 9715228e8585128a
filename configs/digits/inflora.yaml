# No such setting is published: InfLoRA is meant for a pretrained network.
extends: digits/naive-adam
train: {lr: 1.0e-2}
method: {name: inflora, threshold: 0.999, adapter_rank: 16}
