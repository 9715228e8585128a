# The cold start for one CPU core: a narrow ResNet-18, five epochs a task and no augmentation.
benchmark: {name: cifar100, tasks: 10, validation: 0.05, scenario: class-incremental}
model: {name: reduced-resnet18, width: 16}
train: {epochs: 5, eval_batch_size: 256, lr: 0.02, momentum: 0.9, weight_decay: 5.0e-4, schedule: cosine}
classifier: {drift_ridge: 0.1}
