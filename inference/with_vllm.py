"""Answer a prompt in vLLM's own environment: python inference/with_vllm.py TARGET DRAFT"""

import json
import sys
from pathlib import Path

from vllm import LLM, SamplingParams

if __name__ == "__main__":  # vLLM's workers import this file too
    target, draft = sys.argv[1:]
    block = json.loads(Path(draft, "config.json").read_text())["dflash_config"]["block_size"]
    speculation = {"method": "dflash", "model": draft, "num_speculative_tokens": block - 1}
    llm = LLM(target, speculative_config=speculation, max_model_len=2048)
    messages = [
        {"role": "user", "content": "Write a Python function that merges two sorted lists."}
    ]
    (result,) = llm.chat(messages, SamplingParams(temperature=0, max_tokens=96))
    print(result.outputs[0].text)
