"""The patches that need nothing but a JAX before 0.6. They load only there."""
