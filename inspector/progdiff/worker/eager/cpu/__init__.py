"""The stand-ins that let eager code written for GPUs run on CPUs."""
