# TRGP+SD with soft strengths, chosen on validation data. It is not a published method.
extends: cifar100-10-short/trgp-sd
train: {optimizer: adam, lr: 0.001}
method:
  softness: 0.002
  samples: 1000
  threshold: 0.9
  threshold_step: 0
  decoupling: {accumulate: false, forced: true}
