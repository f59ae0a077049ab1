"""Answer a prompt in SGLang's own environment: python inference/with_sglang.py TARGET DRAFT"""

import json
import sys
from pathlib import Path
from typing import Any

from sglang import Engine
from transformers import AutoTokenizer

if __name__ == "__main__":  # SGLang's workers import this file too
    target, draft = sys.argv[1:]
    config = json.loads(Path(draft, "config.json").read_text()) if Path(draft).is_dir() else {}
    speculation: dict[str, Any] = {"speculative_algorithm": "DFLASH"}
    if "markov_rank" in config:
        guesses = config["block_size"] if config["sample_from_anchor"] else config["block_size"] - 1
        speculation = {"speculative_algorithm": "DSPARK", "speculative_dspark_block_size": guesses}
    engine = Engine(model_path=target, speculative_draft_model_path=draft, **speculation)
    messages = [
        {"role": "user", "content": "Write a Python function that merges two sorted lists."}
    ]
    prompt = AutoTokenizer.from_pretrained(target).apply_chat_template(
        messages, add_generation_prompt=True
    )
    result = engine.generate(
        input_ids=prompt["input_ids"], sampling_params={"temperature": 0, "max_new_tokens": 96}
    )
    print(result["text"])
    engine.shutdown()
