"""The hot loop's ops. Each has a plain torch reference beside it, and none knows of transformers.

`choice` picks each op's implementation and has `compiling`. `first_use` has `check_kernels` and `known_verdicts`.
"""
