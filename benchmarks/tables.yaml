# The tables of the manual and the README. `python -m benchmarks.page` fills them in.
# A row's gain is over the first row of its table, or with `pairs` over the first of its pair.

headline:
  columns: [Method, Seeds, ACC, BWT, Published]
  rows:
    - {run: pmnist/gpm, label: "Permuted MNIST, GPM"}
    - {run: pmnist/trgp, label: "Permuted MNIST, TRGP"}
    - {run: cifar100-10/gpm, label: "CIFAR-100 in ten tasks, GPM"}
    - {run: cifar100-10/trgp, label: "CIFAR-100 in ten tasks, TRGP"}
    - {run: cifar100-10/best, label: "CIFAR-100 in ten tasks, our `best` preset"}
    - {run: cifar100-20/trgp, label: "CIFAR-100 in twenty tasks, TRGP"}

pmnist:
  columns: [Method, Seeds, ACC, BWT, Published, Against it, ACC by seed]
  rows:
    - {run: pmnist/gpm, within: 1}
    - {run: pmnist/trgp, within: 1}
    - {run: pmnist/gpm-sd method.decoupling.min_cosine=0.999}
    - {run: pmnist/trgp-sd method.decoupling.min_cosine=0.999}

cifar100-10:
  columns: [Method, Seeds, ACC, BWT, Published, Against it, Epochs, Protected]
  rows:
    - {run: cifar100-10/gpm, within: 1.5}
    - {run: cifar100-10/trgp, within: 1.5}
    - {run: cifar100-10/gpm-sd}
    - {run: cifar100-10/trgp-sd}

cifar100-20:
  columns: [Method, Seeds, Validation, ACC, BWT, Published, Against it, Epochs, Protected]
  rows:
    - {run: cifar100-20/trgp, within: 1}
    - {run: cifar100-20/trgp-sd}

not-run:
  columns: [Arguments of `run`, Seeds, Published]
  rows:
    - {run: cifar100-10/sgp}
    - {run: cifar100-20/gpm}
    - {run: cifar100-20/sgp}
    - {run: miniimagenet-20/gpm}
    - {run: miniimagenet-20/gpm-sd}
    - {run: miniimagenet-20/trgp}
    - {run: miniimagenet-20/trgp-sd}
    - {run: miniimagenet-20/sgp}
    - {run: miniimagenet-20/adam-nscl-sd}
    - {run: cifar100-10/adam-nscl}
    - {run: cifar100-10/adam-nscl-sd}
    - {run: cifar100-10/adns}
    - {run: cifar100-20/adam-nscl}
    - {run: cifar100-20/adam-nscl-sd}
    - {run: cifar100-20/adns}
    - {run: tinyimagenet-25/adam-nscl}
    - {run: tinyimagenet-25/adns}

ablation:
  columns: [Arguments of `run`, Seeds, ACC, BWT, Protected, Gain by seed]
  rows:
    - {run: cifar100-10-short/gpm-sd train.epochs=16}
    - {run: cifar100-10-short/gpm train.epochs=16 method.threshold=0.93}
    - run: >-
        cifar100-10-short/gpm-sd train.epochs=16
        method.decoupling.split=false method.decoupling.plasticity_epsilon=0.972
    - run: >-
        cifar100-10-short/gpm train.epochs=16
        method.name=examples/gpm_sd_lab.py:LabGPMSD method.plain=conv1

best-short:
  columns: [Arguments of `run`, Seeds, Validation, ACC, BWT, Gain]
  rows:
    - {run: cifar100-10-short/gpm}
    - run: >-
        cifar100-10-short/gpm train.lr=0.2 train.head_lr=0.02
        method.threshold=0.95 method.threshold_step=0
    - run: >-
        cifar100-10-short/gpm train.lr=0.2 train.head_lr=0.02
        method.threshold=0.9 method.threshold_step=0
    - run: >-
        cifar100-10-short/gpm train.lr=0.2 train.head_lr=0.02
        method.threshold=0.9 method.threshold_step=0 method.softness=0.002 method.samples=1000
    - run: cifar100-10-short/best train.optimizer=sgd train.lr=0.2 train.head_lr=0.02 method.decoupling=false
    - run: cifar100-10-short/best train.optimizer=sgd train.lr=0.2 train.head_lr=0.02 method.samples=null
    - run: cifar100-10-short/best train.optimizer=sgd train.lr=0.2 train.head_lr=0.02
    - {run: cifar100-10-short/best}

best:
  columns: [Arguments of `run`, Seeds, Validation, ACC, BWT, Gain, Epochs]
  rows:
    - {run: cifar100-10/gpm}
    - {run: cifar100-10-short/gpm train.epochs=16 method.threshold=0.93}
    - {run: cifar100-10-short/gpm train.epochs=32 method.threshold=0.95}
    - run: >-
        cifar100-10-short/gpm train.epochs=16 train.lr=0.2 train.head_lr=0.02
        method.threshold=0.97 method.threshold_step=0
    - run: >-
        cifar100-10-short/gpm train.epochs=32 train.lr=0.2 train.head_lr=0.02
        method.threshold=0.97 method.threshold_step=0
    - {run: cifar100-10/best method.decoupling.min_cosine=0.999}
    - {run: cifar100-10/best}

best-extensions:
  columns: [Method, Seeds, Validation, ACC, BWT, Gain]
  rows:
    - label: No extension
      run: cifar100-10-short/best train.optimizer=sgd train.lr=0.2 train.head_lr=0.02 method.decoupling=false
    - label: "`method.extensions=flat-minima method.extensions.flat-minima.mixup_weight=0`"
      run: >-
        cifar100-10-short/best train.optimizer=sgd train.lr=0.2 train.head_lr=0.02 method.decoupling=false
        method.extensions=flat-minima method.extensions.flat-minima.mixup_weight=0
    - label: "`method.extensions=weight-merging`"
      run: >-
        cifar100-10-short/best train.optimizer=sgd train.lr=0.2 train.head_lr=0.02 method.decoupling=false
        method.extensions=weight-merging
    - label: "`train.epochs=8`"
      run: >-
        cifar100-10-short/best train.optimizer=sgd train.lr=0.2 train.head_lr=0.02 method.decoupling=false
        train.epochs=8

extensions:
  columns: [Arguments of `run`, Seeds, Validation, ACC, BWT, Gain, Gain by seed]
  rows:
    - {run: cifar100-10-short/gpm}
    - {run: cifar100-10-short/gpm method.extensions=flat-minima}
    - {run: cifar100-10-short/gpm method.extensions=weight-merging}
    - {run: cifar100-10-short/gpm train.epochs=8}

baselines:
  columns: [Method, Old data, ACC, BWT]
  rows:
    - {run: pmnist-short/naive}
    - {run: pmnist-short/ewc}
    - {run: pmnist-short/agem}
    - {run: pmnist-short/gpm}
    - {run: pmnist-short/gpm-sd, label: GPM+SD (a reconstruction)}
    - {run: pmnist-short/trgp-sd, label: TRGP+SD (a reconstruction)}

pmnist-short:
  columns: [Method, Old data, Learning rate, Seeds, ACC, BWT, Validation, ACC by seed]
  rows:
    - {run: pmnist-short/naive}
    - {run: pmnist-short/ewc}
    - {run: pmnist-short/agem}
    - {run: pmnist-short/gpm}
    - {run: pmnist-short/gpm-sd}
    - {run: pmnist-short/trgp-sd}

cifar100-10-short:
  columns: &short [Arguments of `run`, Seeds, ACC, BWT, Protected]
  rows:
    - {run: cifar100-10-short/gpm}
    - {run: cifar100-10-short/gpm-sd}
    - {run: cifar100-10-short/gpm-sd method.decoupling.min_cosine=null}
    - {run: cifar100-10-short/trgp-sd method.decoupling.accumulate=true}

null-space-short:
  columns: *short
  rows:
    - {run: cifar100-10-short/naive-adam}
    - {run: cifar100-10-short/adam-nscl}
    - {run: cifar100-10-short/adam-nscl-sd method.decoupling.accumulate=true}
    - {run: cifar100-10-short/adns}

twenty-tasks-short:
  columns: *short
  rows:
    - {run: cifar100-20-short/gpm}
    - {run: cifar100-20-short/gpm-sd}
    - {run: cifar100-20-short/trgp-sd}
    - {run: miniimagenet-20-short/gpm}
    - {run: miniimagenet-20-short/gpm-sd}
    - {run: miniimagenet-20-short/trgp-sd}

sd-rmnist:
  columns: &paired [Method, Seeds, Validation, ACC, BWT, Protected, Gain, Gain by seed]
  pairs: true
  rows:
    - {run: rmnist/gpm}
    - {run: rmnist/gpm-sd}
    - {run: rmnist/sgp}
    - {run: rmnist/sgp-sd}
    - {run: rmnist/trgp}
    - {run: rmnist/trgp-sd}
    - {run: rmnist/adam-nscl}
    - {run: rmnist/adam-nscl-sd}
    - {run: rmnist/adns}
    - {run: rmnist/adns-sd}
    - {run: rmnist/adns}
    - {run: rmnist/adns-sd method.ratio=5 method.last_ratio=5, label: "AdNS+SD, ratio 5"}

sd-tolerance:
  columns: [Arguments of `run`, Seeds, Validation, ACC, BWT, Protected, Gain by seed]
  rows:
    - {run: rmnist/gpm method.samples=125}
    - {run: rmnist/gpm-sd method.samples=125 method.decoupling.min_cosine=0.999}
    - {run: rmnist/gpm-sd method.samples=125}

sd-digits:
  columns: *paired
  pairs: true
  rows:
    - {run: digits/gpm}
    - {run: digits/gpm-sd}
    - {run: digits/sgp}
    - {run: digits/sgp-sd}
    - {run: digits/trgp}
    - {run: digits/trgp-sd}
    - {run: digits/adam-nscl}
    - {run: digits/adam-nscl-sd}
    - {run: digits/adns}
    - {run: digits/adns-sd}
    - {run: digits/adns}
    - {run: digits/adns-sd method.ratio=5 method.last_ratio=5, label: "AdNS+SD, ratio 5"}

sd-pmnist:
  columns: *paired
  pairs: true
  rows:
    - run: >-
        pmnist/gpm benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32 train.lr=0.1
    - run: >-
        pmnist/gpm-sd benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32 train.lr=0.1
    - run: >-
        pmnist/sgp benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32 train.lr=0.1
    - run: >-
        pmnist/sgp-sd benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32 train.lr=0.1
    - run: >-
        pmnist/trgp benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32 train.lr=0.1
    - run: >-
        pmnist/trgp-sd benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32 train.lr=0.1
    - run: >-
        pmnist/adam-nscl benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32
    - run: >-
        pmnist/adam-nscl-sd benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32
    - run: >-
        pmnist/adns benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32
    - run: >-
        pmnist/adns-sd benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32
    - run: >-
        pmnist/adns benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32
    - label: AdNS+SD, ratio 5
      run: >-
        pmnist/adns-sd benchmark.tasks=5 benchmark.validation=0.9
        train.epochs=2 train.batch_size=32 method.ratio=5 method.last_ratio=5

vit-short:
  columns: [Method, Seeds, Validation, ACC, BWT, Gain, ACC by seed]
  rows:
    - {run: cifar100-10-vit-short/frozen, label: "`frozen`"}
    - {run: cifar100-10-vit-short/first-task, label: "`first-task`"}
    - {run: cifar100-10-vit-short/naive, label: "`naive`"}
    - {run: cifar100-10-vit-short/best, label: "`best`"}
    - {run: cifar100-10-vit-short/gpm, label: "`gpm`"}
    - {run: cifar100-10-vit-short/gpm-sd, label: "`gpm-sd`"}
    - {run: cifar100-10-vit-short/inflora, label: "`inflora`"}
