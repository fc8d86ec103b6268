"""Patches for JAX from 0.6, which keeps the varying axes in each value's type."""
