"""Exact tangent kernels and Jacobian products of networks."""
