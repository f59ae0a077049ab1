"""One module for each API, gateway, tracer or agent whose logs have a shape of their own."""
