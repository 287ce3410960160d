"""Score a quantized model against its float original on tasks of lm-evaluation-harness.

python examples/harness.py HuggingFaceTB/SmolLM2-135M-Instruct piqa arc_easy --recipe w4a8 --limit 200
"""

import argparse
from collections.abc import Callable
from typing import Any

import lm_eval
from lm_eval.models.huggingface import HFLM
from lm_eval.tasks import TaskManager
from transformers import AutoModelForCausalLM, AutoTokenizer

import qpass


def task_metric(task: str, tokenizer: Any, score: str = "acc", **options: Any) -> Callable[[Any], list[float]]:
    """A metric for `qpass.evaluate`: each document's `score`. `options` go to `lm_eval.simple_evaluate`."""

    def metric(model: Any) -> list[float]:
        wrapped = HFLM(model, tokenizer=tokenizer, batch_size=8)
        results = lm_eval.simple_evaluate(wrapped, tasks=[task], log_samples=True, bootstrap_iters=0, **options)
        # A group has several tasks, and a task lists its documents once for each filter of its answers.
        lists = results["samples"].values()
        return [float(row[score]) for rows in lists for row in rows if row["filter"] == rows[0]["filter"]]

    return metric


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder or a hub name")
    parser.add_argument("tasks", nargs="+")
    parser.add_argument("--recipe", default="w8a8")
    parser.add_argument("--score", default="acc", help="what the tasks report for a document; higher must be better")
    parser.add_argument("--limit", type=int, help="the most documents of each task")
    parser.add_argument("--task-folder", help="YAML files of your own tasks, in place of the built-in ones")
    asked = parser.parse_args(arguments)

    model, tokenizer = AutoModelForCausalLM.from_pretrained(asked.model), AutoTokenizer.from_pretrained(asked.model)
    manager = TaskManager(include_path=asked.task_folder, include_defaults=asked.task_folder is None)
    options = {"limit": asked.limit, "task_manager": manager}
    metrics = {task: task_metric(task, tokenizer, asked.score, **options) for task in asked.tasks}
    result = qpass.evaluate(qpass.quantize(model, asked.recipe), reference=model, metrics=metrics)
    for task, found in result.metrics.items():
        low, high = found.interval
        print(f"{task}: {found.reference:.4f} -> {found.value:.4f} ({found.change:+.4f}; {low:+.4f} to {high:+.4f})")


if __name__ == "__main__":
    main()
