"""Destinations for records. A logger's package is imported only when its writer is made."""

from jaxmetrics.writers.console import Console
from jaxmetrics.writers.csv import Csv
from jaxmetrics.writers.jsonl import Jsonl
from jaxmetrics.writers.memory import Memory
from jaxmetrics.writers.mlflow import Mlflow
from jaxmetrics.writers.tensorboard import TensorBoard
from jaxmetrics.writers.wandb import Wandb

__all__ = ["Console", "Csv", "Jsonl", "Memory", "Mlflow", "TensorBoard", "Wandb"]
