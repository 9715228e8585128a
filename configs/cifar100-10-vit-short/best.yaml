# GPM with soft strengths, chosen on validation data. It is not a published method.
extends: cifar100-10-vit-short/gpm
method: {softness: 0.01}
