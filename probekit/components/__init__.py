"""The base classes of the plugin kinds, and the registry that finds plugins by entry point."""
