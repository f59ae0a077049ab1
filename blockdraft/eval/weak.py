"""Which domains a draft serves poorly."""

from typing import Any

TOO_LOW = 1.5  # a draft and its wider pass cost about half a plain pass
FAR_BEHIND = 0.85  # of the best domain's acceptance length


def weak_domains(domains: dict[str, dict[str, Any]]) -> dict[str, str]:
    """Each with the reason. Answers that loop do not count, unless all do."""
    rows = {}
    for name, domain in domains.items():
        clean = domain.get("without_loops", {})
        row = clean if clean.get("acceptance_length") else domain
        if row.get("acceptance_length"):
            rows[name] = row["acceptance_length"], row.get("acceptance_length_interval")
    sure = {name: bounds[0] for name, (_, bounds) in rows.items() if bounds}
    best, weak = max(sure, key=lambda name: sure[name], default=None), {}
    for name, (length, bounds) in sorted(rows.items(), key=lambda item: item[1][0]):
        if length < TOO_LOW:
            doubt = "" if bounds and bounds[1] < TOO_LOW else ", though more prompts may lift it"
            weak[name] = f"{length:.2f} is under {TOO_LOW}, where a draft seldom pays{doubt}"
        elif best and bounds and bounds[1] < sure[best] and length < FAR_BEHIND * rows[best][0]:
            weak[name] = f"{length:.2f} is {1 - length / rows[best][0]:.0%} under {best}"
    return weak
