# The tables of docs/results.md and the README, which `python -m benchmarks.page` fills in.
# A row's gain is over the nearest control above it.

baselines:
  columns: [Method, Old data, Seeds, ACC, BWT]
  rows:
    - {run: pmnist-short/naive}
    - {run: pmnist-short/ewc}
    - {run: pmnist-short/agem}
    - {run: pmnist-short/gpm}
    - {run: pmnist-short/gpm-sd, label: GPM+SD (a reconstruction)}
    - {run: pmnist-short/trgp-sd, label: TRGP+SD (a reconstruction)}

papers:
  columns: [Arguments, Seeds, ACC, BWT, Published, ACC by seed]
  rows:
    - {run: pmnist/gpm}
    - {run: pmnist/gpm-sd method.decoupling.min_cosine=0.999}
    - {run: pmnist/trgp}
    - {run: pmnist/trgp-sd method.decoupling.min_cosine=0.999}
    - {run: cifar100-10/gpm}
    - {run: cifar100-10/gpm-sd}
    - run: >-
        cifar100-10/gpm-sd
        method.decoupling.accumulate=false method.decoupling.forced=true
    - {run: cifar100-10/trgp}
    - run: >-
        cifar100-10/trgp-sd
        method.decoupling.accumulate=false method.decoupling.forced=true
    - {run: cifar100-20/trgp}
    - run: >-
        cifar100-20/trgp-sd
        method.decoupling.accumulate=false method.decoupling.forced=true
    - {run: miniimagenet-20/gpm}
    - {run: miniimagenet-20/gpm-sd}
    - run: >-
        miniimagenet-20/gpm
        benchmark.validation=0.05 train.epochs=10 train.batch_size=10 method.threshold_step=0.0003
    - {run: miniimagenet-20/trgp train.precision=bfloat16}
    - {run: miniimagenet-20/trgp-sd train.precision=bfloat16}

null-space:
  columns: [Arguments, Seeds, ACC, BWT]
  rows:
    - {run: cifar100-10/adam-nscl benchmark.first_tasks=2}
    - run: >-
        cifar100-10/adam-nscl
        train.epochs=10 'train.milestones=[4,8]' train.precision=bfloat16
    - run: >-
        cifar100-10/adam-nscl-sd
        train.epochs=10 'train.milestones=[4,8]' train.precision=bfloat16
    - run: >-
        cifar100-20/adam-nscl-sd
        train.epochs=10 'train.milestones=[4,8]' benchmark.first_tasks=3
    - run: >-
        miniimagenet-20/adam-nscl-sd
        train.epochs=10 'train.milestones=[4,8]' benchmark.first_tasks=3 train.precision=bfloat16

decoupling:
  columns: [Method, Arguments, Seeds, ACC, BWT, Protected, Gain by seed]
  rows:
    - label: GPM at a lower threshold
      run: cifar100-10-short/gpm train.epochs=16 method.threshold=0.93
      control: true
    - label: GPM+SD without the split
      run: >-
        cifar100-10-short/gpm-sd train.epochs=16
        method.decoupling.split=false method.decoupling.plasticity_epsilon=0.972
        method.decoupling.accumulate=false method.decoupling.forced=true
    - label: The lab's rule
      run: >-
        cifar100-10-short/gpm train.epochs=16
        method.name=examples/gpm_sd_lab.py:LabGPMSD method.plain=conv1
    - run: >-
        cifar100-10-short/gpm-sd train.epochs=16
        method.decoupling.accumulate=false method.decoupling.forced=true
    - {run: rmnist/gpm, control: true}
    - {run: rmnist/gpm-sd}
    - {run: digits/gpm, control: true}
    - {run: digits/gpm-sd}

best:
  columns: [Arguments, Seeds, Validation, ACC, BWT, ACC by seed]
  rows:
    - {run: cifar100-10-short/gpm train.epochs=32 method.threshold=0.95}
    - {run: cifar100-10/best}
    - run: >-
        cifar100-10-short/gpm train.lr=0.2 train.head_lr=0.02
        method.threshold=0.9 method.threshold_step=0
    - {run: cifar100-10-short/best}
    - {run: cifar100-10/best method.softness=0.001 method.two_sided=false}
    - {run: cifar100-10/best train.epochs=12 method.name=gpm}
    - run: >-
        cifar100-10/best train.epochs=12 method.name=gpm
        method.softness=0.001 method.two_sided=false

twenty-tasks:
  columns: [Arguments, Seeds, Validation, ACC, BWT]
  rows:
    - {run: cifar100-20/trgp}
    - {run: cifar100-10/best benchmark.tasks=20}

miniimagenet:
  columns: [Arguments, Seeds, Validation, ACC, BWT]
  rows:
    - {run: miniimagenet-20/trgp train.precision=bfloat16}
    - {run: miniimagenet-20/best train.precision=bfloat16}
    - {run: miniimagenet-20/trgp benchmark.first_tasks=12}
    - {run: miniimagenet-20/best benchmark.first_tasks=12}

class-incremental:
  columns: [Arguments, Seeds, Last, Average, BWT, Last by seed]
  rows:
    - {run: cifar100-10-cold-short/first-task}
    - {run: cifar100-10-cold-short/naive}
    - {run: cifar100-10-cold-short/lwf}
    - {run: cifar100-10-cold-short/gpm}
    - {run: cifar100-10-cold-short/gpm-sd}
    - {run: cifar100-10-cold-short/best}
    - {run: cifar100-10-cold-short/best method.two_sided=true}
    - {run: cifar100-10-vit-short/frozen}
    - {run: cifar100-10-vit-short/first-task}
    - {run: cifar100-10-vit-short/naive}
    - {run: cifar100-10-vit-short/inflora}
    - {run: cifar100-10-vit-short/gpm}
    - {run: cifar100-10-vit-short/gpm-sd}
    - {run: cifar100-10-vit-short/best}
