"""`--shapes-only`: an eager script at its real size, with no real memory or arithmetic.

Paddle's shape inference, autograd and allocator all run. Only its CPU kernels are replaced: one that is given a large
tensor of floats allocates its results and computes nothing, so their pages are never touched (kernels.cc). Small
tensors are real, and a small result of large ones is filled with ones.

Ranks run a few at a time, and do not meet. Only integers travel between them, such as the shapes that a pipeline
sends ahead, and those go through files (mailbox.py). Whether their collectives agree is read from their traces.
"""
