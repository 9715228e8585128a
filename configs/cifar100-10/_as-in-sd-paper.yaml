# Space Decoupling on the benchmarks of its paper, with the intersection that fits the paper's
# table of dimensions.
method:
  decoupling: {min_cosine: 0.999, accumulate: true, forced: false}
