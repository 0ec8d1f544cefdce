"""Convolutions and linear layers.

`functions` and `spec` define them, `layer` restates them as the kernels see them, and `plan` launches those.
Each subclass of `Kernel` holds one kernel's rules, candidates, cost and launch, and `choices` ranks them.
In a model, `fusion` joins `neighbours` into one `fused` op of one or more `stage`s.
"""
