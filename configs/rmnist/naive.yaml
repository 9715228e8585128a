# Rotated MNIST, small enough for seconds: 2,000 training images a task, and as many for validation.
benchmark: {name: rmnist, tasks: 5, degrees: 30, examples: 4000, validation: 0.5}
model: {name: mlp, hidden: [100, 100]}
train: {epochs: 2, batch_size: 32, eval_batch_size: 1000, lr: 0.1}
method: {name: naive}
