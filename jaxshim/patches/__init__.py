"""The patches, a public module each. Only this package knows private names of JAX and chex."""
