"""The probes that record an eager step as a program. They only read, on any device."""
