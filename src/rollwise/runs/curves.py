from rollwise.runs.folder import held_out_curve, training_rows
from rollwise.storage.files import Journal

__all__ = ["held_out_curve", "last_step", "training_rows"]


def last_step(metrics: Journal) -> int:
    return int(next(metrics.backwards(), {"step": 0})["step"])
