"""Answer a prompt in vLLM's own environment: python inference/with_vllm.py TARGET DRAFT"""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":  # vLLM's workers import this file too
    target, draft = sys.argv[1:]
    config = json.loads(Path(draft, "config.json").read_text())
    slots = config["dflash_config"]["block_size"]
    speculation = {
        "method": "dspark" if "markov_rank" in config else "dflash",
        "model": draft,
        "num_speculative_tokens": slots if config.get("sample_from_anchor") else slots - 1,
    }
    llm = LLM(target, speculative_config=speculation, max_model_len=2048)
    messages = [
        {"role": "user", "content": "Write a Python function that merges two sorted lists."}
    ]
    (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=96))
    print(result.outputs[0].text)
