"""Prints a dataset of prompts of about 4,000 tokens, made of Python's own library source.

python benchmarks/long_prompts.py > long.jsonl
"""

import argparse
import inspect
import json
import textwrap

CHARACTERS = 16_500

for module in (textwrap, argparse):
    source = inspect.getsource(module)[:CHARACTERS]
    question = f"{source}\n\nExplain what the code above does, and how to use it."
    print(json.dumps({"messages": [{"role": "user", "content": question}]}))
