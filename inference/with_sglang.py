"""Answer a prompt in SGLang's own environment: python inference/with_sglang.py TARGET DRAFT"""

import sys

from sglang import Engine
from transformers import AutoTokenizer

if __name__ == "__main__":  # SGLang's workers import this file too
    target, draft = sys.argv[1:]
    engine = Engine(
        model_path=target, speculative_algorithm="DFLASH", speculative_draft_model_path=draft
    )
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
