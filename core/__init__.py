"""The host-independent logic of Copyward. No module in this package imports a host."""
