"""Answer prompts with a draft: python inference/python_api.py runs/default/draft"""

import sys

from blockdraft import Speculator

speculator = Speculator.from_pretrained(sys.argv[1])
prompts = ["Write a Python function that merges two sorted lists.", "How do I read a CSV file?"]
for result in speculator.generate(prompts, max_new_tokens=96, temperature=0.7, seed=1):
    print(result.text)
    print(f"-- {len(result.tokens)} tokens in {1 + len(result.produced)} target passes\n")
