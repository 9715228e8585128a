# The method of cifar100-10-vit-short/best. A task has about 20 times as many steps here, in which
# old outputs drift, so the softness is lower. These values have not been tuned or run.
extends: cifar100-10-vit/gpm
method: {softness: 0.001}
