"""A function's description, as the task that it was written for."""

import re

MAX_TASK_LENGTH = 200  # characters
NOT_VERBS = ("a", "an", "the", "this", "if", "same", "see")
SENTENCE_END = re.compile(r"\.\s|\.$")
THIRD_PERSON_ENDING = re.compile(r"(?<=ch|sh|ss)es$|(?<![isu])s$")


def first_sentence(description: str) -> str:
    paragraph = description.split("\n\n")[0]
    return SENTENCE_END.split(" ".join(paragraph.split()))[0]


def infinitive(verb: str) -> str:
    if verb.endswith("ies"):
        return verb.removesuffix("ies") + "y"
    return THIRD_PERSON_ENDING.sub("", verb)


def task_of(docstring: str) -> str | None:
    """A docstring's first sentence, as what follows "to": "Returns x." gives "return x"."""
    sentence = first_sentence(docstring)
    verb, _, rest = sentence.partition(" ")
    if not verb.isalpha() or verb.lower() in NOT_VERBS:
        return None
    if rest.count(" ") < 2 or len(sentence) > MAX_TASK_LENGTH:
        return None
    return f"{infinitive(verb.lower())} {rest}"
