"""The subprocess that runs `core` for the WebUI. This package never imports the host."""
