"""The check at start: each CUDA kernel against its torch twin, and a replayed graph against an eager pass.

A kernel's twin is the same operation in `ReferenceKernels`. A trial is one comparison of the two, on random values in
the shapes that the model will use. `inventory` lists a rank's trials, `kernel_check` runs them on a `Harness`, and
`pass_record` remembers that they passed.
"""
