"""Reasoning about jaxprs that holds for both of JAX's checks."""
