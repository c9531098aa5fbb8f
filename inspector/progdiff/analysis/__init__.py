"""Proves that a job's ranks compute what one process would, by running their programs on placements, not numbers.

The model. Each set of ranks that a ring joins is an axis. On each axis, a value's placement says how the ranks' copies
relate to the value that one process would have: replicated, sharded along a dimension, partial, and so on (domain.py).
Ranks with batches of their own stand for one process that takes those batches in turn and averages their gradients.
A gradient is a sum of terms, each with a placement and a coefficient. A parameter is verified if its update is given
its whole gradient with coefficient 1, and the step leaves the parameter placed as it found it.

The parts. `assume` decides all that dumps cannot show, and names each decision. `ops` has one rule for each family of
ops. A rule never guesses: where it does not apply, the result is unknown, which is neither verified nor an error.
`interpret` runs the startup program and then the step, joins the two sides of each branch, and repeats the step until
the state that it leaves is the state that it started from.

The limits. Ranks are taken to meet in each collective; other rules check that. Gradient ops are taken to differentiate
their forward ops. The order of the shards along a dimension is not followed. Loops are run once.
"""
