"""Answers a file of prompts on Ray, with one model for each actor.

python examples/training_data.py
python examples/ray_inference.py google/flan-t5-small dates-held-out.jsonl answers/ --column input
"""

import argparse
import os

import ray

import relume.ray

parser = argparse.ArgumentParser(description="Answers a file of prompts on Ray.")
parser.add_argument("model", help="a checkpoint that every node can read, or a hub name")
parser.add_argument("prompts", help="a file of JSON Lines")
parser.add_argument("out", help="the folder for the answers, as Parquet")
parser.add_argument("--column", default="prompt", help="the key that holds the prompts")
parser.add_argument("--address", default="local", help="a cluster to join, as HOST:PORT (default: start Ray here)")
parser.add_argument("--workers", type=int, help="how many actors (default: as many as there is room for)")
arguments = parser.parse_args()

ray.init(address=arguments.address)
prompts = ray.data.read_json(os.path.abspath(arguments.prompts), lines=True)
answers = relume.ray.generate(
    prompts, arguments.model, column=arguments.column, workers=arguments.workers, max_tokens=64, error_column="error"
)
answers.write_parquet(os.path.abspath(arguments.out), mode=ray.data.SaveMode.ERROR)
print(f"the answers are in {arguments.out}")
