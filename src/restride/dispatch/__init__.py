"""The ways into the engine: ATen overrides, direct calls and `explain`."""
