extends: _protocol.yaml
model: {trained_layers: [qkv]}
train: {lr: 2.0e-3}
method:
  name: inflora
  samples: 125
  include: ["backbone.blocks.[89].attn.qkv", "backbone.blocks.1?.attn.qkv"]
  adapt: ["*.qkv"]
