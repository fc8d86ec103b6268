"""The hooks that both of JAX's checks share. Patches list them among their edits."""
