"""One module for each API, gateway, tracer or agent whose logs have a shape of their own.

Each translates into the spelling of OpenAI's chat API, and `messages`, `responses` and
`conversations` then read that. `envelopes` picks the module for a record that holds one model call,
and `sessions` for those that must first be joined or split.
"""
