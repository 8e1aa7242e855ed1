"""The usual way to merge. Usage: python peft_merge.py BASE ADAPTER OUT DEVICE"""

import sys

from peft import PeftModel
from transformers import AutoModelForCausalLM

base, adapter, out, device = sys.argv[1:]
model = AutoModelForCausalLM.from_pretrained(base, dtype="bfloat16", device_map=device)
merged = PeftModel.from_pretrained(model, adapter, torch_device=device).merge_and_unload()
merged.save_pretrained(out)
