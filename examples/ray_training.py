"""Fine-tunes a T5 on Ray, with each batch shared among the workers. The same command again resumes the run.

python examples/training_data.py
python examples/ray_training.py google/flan-t5-small dates.jsonl dates-ray --steps 100
relume run dates-ray "ISO date: Friday, 25 Dec 2026"
"""

import argparse

import ray

import relume.ray

parser = argparse.ArgumentParser(description="Fine-tunes a T5 on Ray.")
parser.add_argument("model", help="a checkpoint that every node can read, or a hub name")
parser.add_argument("data", help="pairs of an input and a target, as for `relume train`")
parser.add_argument("out", help="the run's folder, on storage that every node shares")
parser.add_argument("--address", default="local", help="a cluster to join, as HOST:PORT (default: start Ray here)")
parser.add_argument("--workers", type=int, default=2)
parser.add_argument("--threads", type=int, default=1, help="of each worker")
parser.add_argument("--steps", type=int, default=100)
arguments = parser.parse_args()

ray.init(address=arguments.address)
relume.ray.train(
    arguments.model,
    arguments.data,
    arguments.out,
    workers=arguments.workers,
    threads=arguments.threads,
    steps=arguments.steps,
    batch=8 * arguments.workers,
    learning_rate=0.003,
    on_step=lambda step: print(f"step {step.step}: loss {step.mean_loss:.4f} in {step.seconds:.2f} s"),
)
