"""The trainer. `build.train` wires it from a config, and `loop.run` is its main loop."""
