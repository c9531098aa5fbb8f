"""Static Fleet: building a rank's programs, and running them on GPUs or CPUs."""
