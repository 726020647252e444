"""The built-in and user-defined characters."""
