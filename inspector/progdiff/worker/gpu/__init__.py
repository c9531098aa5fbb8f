"""The pretend GPU: what stands in for CUDA and NCCL when ranks run on CPUs."""
