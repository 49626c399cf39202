"""The terms of the loss. Each is a module that owns its state."""
