# Adapts the default run's draft to new prompts, and keeps what it learned. For a large target, name
# a published draft under `init`, add `target`, and give it more minutes.
init: runs/default/draft
data:
  - data/requests.jsonl # your new traffic
  - runs/default # prepared answers of the first domain; a source of its prompts works too
mix: [1, 1]
minutes: 5
out: runs/adapted
