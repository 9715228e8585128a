# The published settings: adapters of rank 10 on the key and value of every block.
extends: cifar100-10-vit/naive
model: {trained_layers: [qkv]}
train: {lr: 5.0e-4}
method: {name: inflora, threshold: 0.95, adapter_rank: 10, include: ["*.qkv"], adapt: ["*.qkv"]}
