# The projection method that was best on validation data in the search of docs/class-incremental.md.
# It is not a published method.
extends: cifar100-10-vit-short/gpm
method: {softness: 0.01}
