"""Use a draft from transformers' generate: python inference/with_transformers.py DRAFT TARGET"""

import sys

from transformers import AutoModelForCausalLM, AutoTokenizer, TextStreamer

from blockdraft import with_draft

draft, target = sys.argv[1:]
tokenizer = AutoTokenizer.from_pretrained(target)
model = AutoModelForCausalLM.from_pretrained(target, dtype="float32")

messages = [{"role": "user", "content": "Write a Python function that merges two sorted lists."}]
inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
options = {"max_new_tokens": 96, "do_sample": False}

decoding = with_draft(draft)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
drafted = model.generate(**inputs, **options, streamer=streamer, custom_generate=decoding)
plain = model.generate(**inputs, **options)
print(f"-- the same tokens as without the draft: {drafted.equal(plain)}")
