"""Which domains a draft serves poorly."""

from collections.abc import Mapping
from typing import Any

TOO_LOW = 1.5  # a draft and its wider pass cost about half a plain pass
FAR_BEHIND = 0.85  # of the best domain's acceptance length


def fair_figures(domain: Mapping[str, Any]) -> Mapping[str, Any]:
    """Without the prompts that the draft trained on and the answers that loop, if any are left."""
    for key in ("unseen", "without_loops"):
        if domain.get(key, {}).get("acceptance_length"):
            domain = domain[key]
    return domain


def weak_domains(domains: Mapping[str, Mapping[str, Any]]) -> dict[str, str]:
    """Each with the reason, the weakest first. Lookup counts as a rival too."""
    lengths = {}
    beaten = {}
    intervals = {}
    for name, domain in domains.items():
        figures = fair_figures(domain)
        lookup = figures.get("lookup", {})
        if lookup.get("ratio_interval") and lookup["ratio_interval"][1] < 1:
            beaten[name] = lookup["acceptance_length"]
        if figures.get("acceptance_length"):
            lengths[name] = figures["acceptance_length"]
            if figures.get("acceptance_length_interval"):
                intervals[name] = figures["acceptance_length_interval"]
    best = max(intervals, key=lambda name: intervals[name][0], default=None)

    weak = {}
    for name, length in sorted(lengths.items(), key=lambda item: item[1]):
        at_most = intervals[name][1] if name in intervals else float("inf")
        if name in beaten:
            weak[name] = f"{length:.2f} is under the {beaten[name]:.2f} of n-gram lookup"
        elif length < TOO_LOW:
            doubt = "" if at_most < TOO_LOW else ", though more prompts may lift it"
            weak[name] = f"{length:.2f} is under {TOO_LOW}, where a draft seldom pays{doubt}"
        elif best and at_most < intervals[best][0] and length < FAR_BEHIND * lengths[best]:
            weak[name] = f"{length:.2f} is {1 - length / lengths[best]:.0%} under {best}"
    return weak
