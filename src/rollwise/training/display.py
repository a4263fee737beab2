from rollwise.runs.display import Display

__all__ = ["Display"]
