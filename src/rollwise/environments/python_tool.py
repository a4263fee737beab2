"""The tool `python`: a program in the sandbox."""

from collections.abc import Callable

from rollwise.execution.sandbox.base import Sandbox

# As at Python's own prompt, a last line that is an expression shows its value.
_SHOW_LAST = """\
import ast, linecache, sys, traceback
source = sys.stdin.read()
linecache.cache["<code>"] = (len(source), None, source.splitlines(True), "<code>")
try:
    body = ast.parse(source, "<code>").body
    last = [body.pop()] if body and isinstance(body[-1], ast.Expr) else []
    names = {"__name__": "__main__"}
    exec(compile(ast.Module(body, []), "<code>", "exec"), names)
    exec(compile(ast.Interactive(last), "<code>", "single"), names)
except Exception as error:
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.filename == "<code>"]
    sys.exit("".join(traceback.format_list(frames[-3:]) + traceback.format_exception_only(error)).rstrip())
"""
_MOST_CHARACTERS = 20_000  # far more than an observation holds, and quick to tokenise


def python_tool(sandbox: Sandbox) -> Callable[[str], str]:
    sandbox.check()

    def python(code: str) -> str:
        """Runs a Python program and returns what it prints. Nothing is kept from one call to the next.

        Args:
            code: The whole program.
        """
        if not isinstance(code, str):
            raise TypeError("code must be text")
        run = sandbox.run(_SHOW_LAST, code)
        # What went wrong comes first, since a long result loses its end.
        parts = [f"Stopped at the limit on {run.limit}." if run.limit else "", run.stderr, run.stdout]
        return "\n".join(part[:_MOST_CHARACTERS].rstrip() for part in parts if part.strip()) or "(no output)"

    return python
