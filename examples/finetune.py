"""Fine-tune a chat model in FP8 with TRL's SFTTrainer, then let it answer.

python examples/finetune.py [--model NAME] [--steps N] [--force]
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer
from trl import SFTConfig, SFTTrainer

import fp8_compile

CAPITALS = {
    "Canada": "Ottawa",
    "Egypt": "Cairo",
    "France": "Paris",
    "Italy": "Rome",
    "Japan": "Tokyo",
    "Kenya": "Nairobi",
    "Norway": "Oslo",
    "Peru": "Lima",
}


def question(country: str) -> list[dict[str, str]]:
    return [{"role": "user", "content": f"What is the capital of {country}?"}]


def lessons() -> Dataset:
    """Conversations that teach the model one way of phrasing its answer."""
    answers = [
        [{"role": "assistant", "content": f"{city}, of course."}] for city in CAPITALS.values()
    ]
    return Dataset.from_dict({"prompt": list(map(question, CAPITALS)), "completion": answers})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=20)
    parser.add_argument(
        "--force", action="store_true", help="use FP8 even where a GPU would gain no speed from it"
    )
    args = parser.parse_args()
    tokenizer = AutoTokenizer.from_pretrained(args.model)
    model = AutoModelForCausalLM.from_pretrained(args.model)

    fp8_compile.enable(model, {"force": args.force})

    with fp8_compile.capture() as report, tempfile.TemporaryDirectory() as folder:
        config = SFTConfig(folder, max_steps=args.steps, use_cpu=not torch.cuda.is_available())
        SFTTrainer(model, config, train_dataset=lessons(), processing_class=tokenizer).train()

        prompt = tokenizer.apply_chat_template(
            question("Spain"), add_generation_prompt=True, return_tensors="pt"
        ).to(model.device)
        tokens = model.eval().generate(**prompt, max_new_tokens=12, use_cache=True)

    print(f"\n{report}\n")
    print(question("Spain")[0]["content"])
    print(tokenizer.decode(tokens[0, prompt["input_ids"].size(1) :], skip_special_tokens=True))


if __name__ == "__main__":
    main()
