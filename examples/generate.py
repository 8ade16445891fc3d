"""Generates text from a quantized model, on a CPU unless told otherwise.

tl-blockscaled quantize HuggingFaceTB/SmolLM2-135M-Instruct smollm2-nvfp4
python examples/generate.py smollm2-nvfp4 "What is the capital of France?"
"""

import argparse

import torch
from transformers import AutoTokenizer, TextStreamer

import tl_blockscaled as bs

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
parser.add_argument("model", help="a folder, or a model on Hugging Face")
parser.add_argument("prompt", nargs="?", default="What is the capital of France?")
parser.add_argument("--tokens", type=int, default=40, help="the most to generate")
parser.add_argument("--device", default="cpu")
arguments = parser.parse_args()

# Most CPUs multiply 16-bit floats slowly.
model = bs.load_model(arguments.model, arguments.device, torch.float32 if arguments.device == "cpu" else None)
bs.fuse_model(model)
tokenizer = AutoTokenizer.from_pretrained(arguments.model)

prompt = arguments.prompt
if tokenizer.chat_template:
    chat = [{"role": "user", "content": prompt}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, tokenize=False)
inputs = tokenizer(prompt, return_tensors="pt", add_special_tokens=not tokenizer.chat_template)
streamer = TextStreamer(tokenizer, skip_prompt=True, skip_special_tokens=True)
model.generate(**inputs.to(model.device), max_new_tokens=arguments.tokens, do_sample=False, streamer=streamer)
