from rollwise.runs.identity import stop_holds

__all__ = ["stop_holds"]
