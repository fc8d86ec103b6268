"""Patches for JAX before 0.6, which rewrites the traced body and tracks replicated axes."""
