# GPM+SD's best rate on validation data, of 0.05 to 0.3. At 0.3 it diverges with some seeds.
extends: _train.yaml
train: {lr: 0.2}
