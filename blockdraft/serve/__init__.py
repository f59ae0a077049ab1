"""The target behind the OpenAI API. Only `commands/serving.py` imports what needs its extra."""
