"""Which domains a draft serves poorly."""

from collections.abc import Mapping
from typing import Any

TOO_LOW = 1.5  # a draft and its wider pass cost about half a plain pass
FAR_BEHIND = 0.85  # of the best domain's acceptance length


def weak_domains(domains: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Each with the reason, the weakest first. Answers that loop do not count, unless all do."""
    lengths = {}
    intervals = {}
    for name, domain in domains.items():
        clean = domain.get("without_loops", {})
        figures = clean if clean.get("acceptance_length") else domain
        if figures.get("acceptance_length"):
            lengths[name] = figures["acceptance_length"]
            if figures.get("acceptance_length_interval"):
                intervals[name] = figures["acceptance_length_interval"]
    best = max(intervals, key=lambda name: intervals[name][0], default=None)

    weak = {}
    for name, length in sorted(lengths.items(), key=lambda item: item[1]):
        at_most = intervals[name][1] if name in intervals else float("inf")
        if length < TOO_LOW:
            doubt = "" if at_most < TOO_LOW else ", though more prompts may lift it"
            weak[name] = f"{length:.2f} is under {TOO_LOW}, where a draft seldom pays{doubt}"
        elif best and at_most < intervals[best][0] and length < FAR_BEHIND * lengths[best]:
            weak[name] = f"{length:.2f} is {1 - length / lengths[best]:.0%} under {best}"
    return weak
