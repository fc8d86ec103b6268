"""How jaxshim hooks `check_rep`, which rewrites the traced body before JAX 0.6."""
