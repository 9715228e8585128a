# Class-incremental CIFAR-100 on ViT-B/16, as in InfLoRA's code. The classifier and the validation
# data are ours, and so is this rate for training whole weight matrices.
benchmark: {name: cifar100, tasks: 10, validation: 0.05, scenario: class-incremental}
model: {name: vit, architecture: vit_base_patch16_224.augreg_in21k, normalise: false, crop: true}
train: {epochs: 20, batch_size: 128, optimizer: adam, lr: 2.0e-5, head_lr: 5.0e-4, schedule: cosine}
method: {name: naive}
