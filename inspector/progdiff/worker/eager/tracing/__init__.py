"""Records an eager step as a program. The probes only read, on any device.

Every op that Python calls passes through `Dispatch`, and the tracer puts it on a tape (tracer.py, tape.py). A tensor
becomes a variable by its Python object, or by its memory if it is a gradient or a fused buffer (cells.py). The backward
pass runs in C++, where no op can be seen, so hooks say which node autograd has reached, and the gradient op is written
from the forward op (autograd.py). Collectives are taken from the calls on process groups (collectives.py).

Limits: only the branch that a step takes is recorded. What C++ does unasked is known only from Paddle's source, such as
the buckets of DataParallel's reducer. A value that passes through numpy comes back as a new input.
"""
