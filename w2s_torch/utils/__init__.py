"""Devices, BLAS, hashing, atomic files, memory limits, processes and the class registry."""
