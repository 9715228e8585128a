# The best on validation data of the search in docs/class-incremental.md. It is not a published method.
extends: cifar100-10-vit-short/gpm
method: {softness: 0.01}
