"""Generate text with a Hugging Face model whose weights are in FP8.

python examples/generate.py [--model NAME] [--tokens N] [PROMPT ...]
"""

import argparse
from typing import Any

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import fp8_compile

PROMPTS = ["The capital of France is", "Water boils at", "To sort a list in Python, you call"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("prompts", nargs="*", default=PROMPTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--tokens", type=int, default=16, help="to add to each prompt")
    args = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    tokenizer: Any = AutoTokenizer.from_pretrained(args.model)
    model: Any = AutoModelForCausalLM.from_pretrained(args.model, dtype=torch.bfloat16)
    fp8_compile.quantize_(model.to(device))
    fp8_compile.enable(model)

    # With a static cache on a GPU, each step of decoding is one CUDA graph.
    settings = {"cache_implementation": "static", "max_new_tokens": args.tokens, "do_sample": False}
    with fp8_compile.capture() as report:
        for prompt in args.prompts:
            inputs = tokenizer(prompt, return_tensors="pt", return_token_type_ids=False).to(device)
            print(tokenizer.decode(model.generate(**inputs, **settings)[0]))
    print(report)


if __name__ == "__main__":
    main()
