"""The patches that need nothing but JAX 0.6 or later. They load only there."""
