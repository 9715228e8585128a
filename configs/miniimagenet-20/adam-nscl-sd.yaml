extends: miniimagenet-20/adam-nscl
method: {ratio: 5, decoupling: {min_cosine: 0.999, accumulate: true, forced: false}}
