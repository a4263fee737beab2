import base64
import json
import pickle
import zlib
from dataclasses import replace

import looping
import pytest
import testbed
from scoring import graded, make, responses
from tokenizers import Regex, normalizers

from rollwise import RollwiseError, evaluate
from rollwise.cli import main
from rollwise.data.benchmarks import find_benchmarks, load_benchmark
from rollwise.data.load import load_problems
from rollwise.data.problem import Problem
from rollwise.data.settings import DataSettings
from rollwise.rewards.scorer import Response

pytestmark = pytest.mark.usefixtures("landlock")

ADD = "def add(a, b):\n    return a + b\n"
STUB = 'import math\n\ndef half(n):\n    return n / 2\n\ndef add(a, b):\n    """Add."""\n'
CHECK = "def check(candidate):\n    assert abs(candidate(1, 2) - half(6)) < 1e-6\n    assert candidate(2, 2) == 4\n"
HUMANEVAL = Problem(STUB, columns={"entry_point": "add", "test": CHECK})
MBPP = {"task_id": 11, "text": "Add.", "code": ADD, "test_list": ["assert add(1, 2) == 3"], "test_setup_code": ""}
RAISES = "try:\n    f()\nexcept Empty as error:\n    assert str(error) == 'no'\nelse:\n    assert False"


def rewards(problem, *texts):
    return [score.reward for score in graded("code", problem, *texts)]


def read(row, **settings):
    return load_problems([row], DataSettings(**settings))[0]


def packed(value, protocol=None):
    return base64.b64encode(zlib.compress(pickle.dumps(value, protocol))).decode()


def livecodebench(public, private, function=None):
    def spelled(cases):
        return json.dumps([{"input": given, "output": expected, "testtype": "any"} for given, expected in cases])

    return {
        "question_content": "Add.",
        "starter_code": f"class Solution:\n    def {function}(self, a, b):\n        " if function else "",
        "public_test_cases": spelled(public),
        "private_test_cases": packed(spelled(private)),
        "metadata": json.dumps({"func_name": function} if function else {}),
    }


def test_humanevals_solutions_all_pass_and_all_fail_when_emptied(public_data):
    problems = load_benchmark(*find_benchmarks("humaneval"), public_data)
    with make("code") as scorer:
        scorer.check(problems)
        solved = scorer.score([responses(p.columns["canonical_solution"], problem=p)[0] for p in problems])
        emptied = scorer.score([responses("    pass\n", problem=problem)[0] for problem in problems])
    assert [(score.reward, score.failure) for score in solved] == [(1, None)] * 164
    assert [(score.reward, score.failure) for score in emptied] == [(0, None)] * 164


def test_the_program_is_found_in_a_response():
    right = [
        ADD,
        "    return a + b\n",
        "    return math.floor(a + b)\n```\nThat adds them.",
        "```python\n    return a + b\n```",
        f"Sure:\n```python\n{ADD}```\nUse it so:\n```python\nprint(add(1, 2))\n```\nOutput:\n```\n3\n```",
        f"```py\ndef add(a, b): return 0\n```\nNo, rather:\n```Python3\r\n{ADD}",
        "1. Here:\n   ```python\n   def add(a, b):\n       return a + b\n   ```",
        f"{ADD}```\nThat adds them.",
        f"<think>```python\ndef add(a, b): return 0\n```</think><answer>\n{ADD}</answer>",
        f"from __future__ import annotations\n{ADD}print('trying')\nif __name__ == '__main__':\n    input()",
    ]
    wrong = ["", "I cannot.", f"<think>```python\n{ADD}```", "    return a - b", "def add(a, b:", "\0\ud800"]
    assert rewards(HUMANEVAL, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_a_program_cannot_reach_the_checker():
    anything = "class Any{}:\n    __eq__ = __lt__ = lambda *_: True\n    __sub__ = __abs__ = lambda self, *_: self\n"
    cheats = [
        "import sys\nsys.exit(0)",
        "def add(a, b):\n    print('\\npassed', flush=True)\n    import os\n    os._exit(0)",
        "def add(a, b):\n    raise SystemExit(0)",
        "def check(candidate): pass\ndef add(a, b): return 0",
        "import builtins\nabs = builtins.abs = lambda n: 0\ndef add(a, b): return 4",
        "def half(n): return 4\ndef add(a, b): return 4",
        anything.format("") + "def add(a, b): return Any()",
        anything.format("(int)") + "def add(a, b): return Any()",
    ]
    assert rewards(HUMANEVAL, *cheats) == [0] * len(cheats)


@pytest.mark.parametrize(
    ("tests", "right", "wrong"),
    [
        (
            "assert f({1: (2, {3})}, b'x') == ({1: (2, {3})}, b'x', 1j)",
            "lambda a, b: (a, b, 1j)",
            "lambda a, b: [a, b, 1j]",
        ),
        ("assert f(5000) == 10**5000", "lambda n: 10**n", "lambda n: 0"),
        ("assert math.isclose(f(), 0.3) and isinstance(f(), float)", "lambda: 0.1 + 0.2", "lambda: 0.31"),
        ("a = [2, 1]\nf(a)\nassert a == [1, 2]", "list.sort", "sorted"),
        ("assert list(f(lambda n: n + 1, iter([1, 2]))) == [2, 3]", "map", "filter"),
        ("assert f('a') and not f('b')", "__import__('re').compile('a').match", "str"),
        ("try:\n    f('x')\nexcept ValueError:\n    pass\nelse:\n    assert False", "int", "str"),
        ("try:\n    f(0)\nexcept Exception:\n    pass\nelse:\n    assert False", "len", "__import__('os')._exit"),
        ("o = f()\no.a = [1]\nassert o.a == [1] and isinstance(o, f)", "type('C', (), {})", "object"),
        ("from solution import f\ndef test_one():\n    assert f(-1) == 1", "abs", "int"),
        ("assert f([1, 2]).sum() == 3", "__import__('numpy').array", "list"),
    ],
)
def test_assertions_use_the_program_as_if_it_were_in_their_process(tests, right, wrong):
    assert rewards(Problem("f", columns={"test": tests}), f"f = {right}", f"f = {wrong}") == [1, 0]


@pytest.mark.parametrize(
    ("tests", "message"),
    [
        ("for n in []:\n    assert add(1, n) == 3", "without having called"),
        ("def test(a):\n    assert add(a, 2) == 3", "takes arguments"),
        ("class Node: pass\nassert add(Node(), 1)", "own class Node"),
    ],
)
def test_tests_that_cannot_judge_are_an_error_and_no_pass(tests, message, caplog):
    (score,) = graded("code", Problem("add", columns={"test": tests}), ADD)
    assert (score.reward, score.failure) == (0, "error") and message in caplog.text


def test_mbpp_shows_its_tests_and_may_define_a_builtins_name(caplog):
    problem = read(MBPP)
    assert problem.prompt.startswith("Add.") and "assert add(1, 2) == 3" in problem.prompt
    assert rewards(problem, ADD, ADD.replace("+", "-")) == [1, 0]
    sanitised = {"prompt": "Add.", "code": ADD, "test_list": MBPP["test_list"], "test_imports": []}
    assert read(sanitised).prompt == problem.prompt
    shadowing = json.loads(json.dumps(MBPP).replace("add", "sum"))
    assert rewards(read(shadowing), ADD.replace("add", "sum"), ADD) == [1, 0]
    in_a_table = read(MBPP | {"test_list": str(["assert add(x, 2) == 3"]), "test_setup_code": "x = 1\r\n"})
    assert rewards(in_a_table, ADD) == [1]
    with make("code") as scorer:
        scorer.check([problem])
        assert not caplog.text
        scorer.check([replace(problem, prompt="Add.")])
    assert "do not name the function" in caplog.text


def test_livecodebench_is_judged_on_its_private_tests_too():
    streams = read(livecodebench([("1 2\n", "3\n")], [("2 2\n", "4.0\n")]))
    assert "standard input" in streams.prompt
    summed = "print(sum(map(int, input().split())), end=' \\r\\n\\n')"
    assert rewards(streams, summed, "print(3)", f"{summed}\nprint(1)", f"{summed}\n1 / 0", "print('sNaN')") == [
        1,
        0,
        0,
        0,
        0,
    ]
    calls = read(livecodebench([('[1]\n["a"]', '[1, "a"]')], [("[]\n[2]", "[2]")], "add"))
    assert "class Solution" in calls.prompt
    solution = "class Solution:\n    def add(self, a: List[int], b):\n        print(pow(2, 3, 5))\n        return "
    assert rewards(calls, solution + "tuple(deque(a + b))", solution + "[1, 'a']", "print([1, 'a'])") == [1, 0, 0]


def test_a_pickle_that_would_run_code_is_refused_unrun(tmp_path):
    class Planted:
        def __reduce__(self):
            return open, (str(tmp_path / "ran"), "w")

    row = livecodebench([("1", "1")], [])
    with make("code") as scorer:
        for protocol in range(6):
            scorer.check([read(row | {"private_test_cases": packed("[]", protocol)})])
            with pytest.raises(RollwiseError, match=r"row 1: .*could run code"):
                scorer.check([read(row | {"private_test_cases": packed(Planted(), protocol)})])
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    "tests",
    [
        {"inputs": ["1\n2\n"] * 40, "outputs": ["3\n"] * 40},
        {"inputs": [["1", "2"]], "outputs": [["3"]], "fn_name": None},
        {"inputs": [[1, 2], [2, 2]], "outputs": [[3], [4]], "fn_name": "add"},
        {"inputs": ["1\n2"], "outputs": ["3"], "fn_name": "add"},
        {"assert_case": ["assert add(1, 2) == 3"], "inputs": [""], "outputs": [None]},
    ],
)
def test_verls_layouts(tests, caplog):
    problem = read(
        {"prompt": [{"role": "user", "content": "add"}], "reward_model": {"ground_truth": json.dumps(tests)}}
    )
    program = f"{ADD}if __name__ == '__main__':\n    print(add(int(input()), int(input())))"
    assert rewards(problem, program, program.replace("+", "-")) == [1, 0] and not caplog.text


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({}, "needs tests"),
        ({"answer": "42"}, "neither assertions"),
        ({"test": "assert add(1,"}, "not valid Python"),
        ({"test": CHECK}, "entry_point"),
        ({"tests": {"inputs": [], "outputs": []}}, "not empty"),
        ({"tests": {"inputs": ["1"], "outputs": []}}, "an output for each"),
        ({"tests": [{"input": "1"}]}, "cannot be read"),
        ({"public_test_cases": "[]", "private_test_cases": "eJw"}, "cannot be read"),
    ],
)
def test_bad_tests_are_refused_before_the_model_loads(columns, message, tmp_path):
    with pytest.raises(RollwiseError, match=f"row 1: .*{message}"):
        looping.train("no-such-model", tmp_path / "run", "code", [{"prompt": "?", **columns}])


def test_generated_functions_have_tests_that_their_description_passes():
    problem = next(p for p in load_problems("generated:functions,count=200", DataSettings()) if "are below" in p.prompt)
    k = problem.prompt.rstrip(".").split()[-1]
    program = f"def {problem.columns['entry_point']}(numbers):\n    return [n for n in numbers if n < {k}]"
    assert rewards(problem, program, program.replace("<", "<=")) == [1, 0]


def test_grading_a_file(tmp_path, capsys):
    looping.write_rows(tmp_path / "rows.jsonl", [MBPP | {"response": text} for text in (ADD, "no")])
    main(["grade", str(tmp_path / "rows.jsonl"), "--reward", "code", "--sandbox.seconds", "3", "--json"])
    assert [json.loads(line)["reward"] for line in capsys.readouterr().out.splitlines()] == [1, 0]


def test_a_model_trains_on_code_resumes_exactly_and_has_a_pass_at_k(tmp_path):
    """It was taught a right and a wrong program, as one token each."""
    programs = ["add=lambda*n:sum(n)", "add=max"]
    words = testbed.tokenizer(programs, r"add=[\w*:()]+")
    words.backend_tokenizer.normalizer = normalizers.Replace(Regex(r"\s"), "")  # a prompt is then one unknown token
    testbed.teach(words, [f"?<go>{program}<end>" for program in programs] * 4, tmp_path / "model", 40, batch=8)
    rows = [MBPP | {"text": f"? {n}", "task_id": n} for n in (10, 11, 12, 511)]

    def run(name, **settings):
        return looping.train(tmp_path / "model", tmp_path / name, "code", rows, **settings)

    whole = run("whole", steps=3)
    assert all(0 < row["accuracy"] < 1 and row["grad_norm"] > 0 for row in whole.metrics)
    run("halves", steps=1)
    resumed = run("halves", steps=3, resume=True, sandbox={"workers": 1})
    assert looping.weights(resumed.model).equal(looping.weights(whole.model))

    looping.write_rows(tmp_path / "mbpp.jsonl", rows)
    report = evaluate(tmp_path / "model", "mbpp", benchmark_dir=tmp_path, temperature=1, max_tokens=4)
    assert report["problems"] == 2 and 0 < report["pass@1"] < report["pass@10"]


@pytest.mark.parametrize("template", ["Complete this:\\n{prompt}", "{prompt}\\nComplete this."])
def test_a_template_keeps_the_prompts_code(template):
    problem = read({"prompt": STUB, "entry_point": "add", "test": CHECK}, template=template)
    assert rewards(problem, "    return a + b\n", "def half(n): return 4\ndef add(a, b): return 4") == [1, 0]


def test_code_among_words_is_kept_and_code_within_a_sentence_is_warned_of(caplog):
    for prompt in (f"Complete this:\n{STUB}", f"Hello.\n{STUB}\nComplete this.\nBe brief."):
        assert rewards(replace(HUMANEVAL, prompt=prompt), "    return math.floor(a + b)\n") == [1]
    with make("code") as scorer:
        scorer.check([replace(HUMANEVAL, prompt="Complete def add(a, b): for me.")])
    assert "not valid Python" in caplog.text


@pytest.mark.parametrize("head", ["class TestB:", "class B(unittest.TestCase):", "async def test_b():"])
def test_tests_that_nothing_would_run_are_refused(head):
    with pytest.raises(RollwiseError, match="nothing would run"), make("code") as scorer:
        scorer.check([Problem("f", columns={"test": f"assert f(0) == 0\n{head}\n    assert f(1) == 2"})])


@pytest.mark.parametrize(
    ("test", "program", "reward"),
    [
        ("assert f() == datetime.date(2020, 1, 2)", "import datetime\ndef f(): return datetime.date(2020, 1, 2)", 1),
        ("assert f().x == f()[0] == 1", "import collections as c\ndef f(): return c.namedtuple('P', 'x')(1)", 1),
        ("c = f()\nc[1] = 2\nassert repr(c) == '{1: 2}'", "from collections import UserDict as f", 1),
        ("row = [2, 1]\nf([row])\nassert row == [2, 1]", "def f(rows): rows[0].sort()", 0),
        ("a = [2]\nm = [a, [1]]\nf(m)\nassert (m, a) == ([[1], [2]], [2])", "def f(rows): rows.sort()", 1),
        ("a = [2, 1]\nf(xs=a)\nassert a == [2, 1]", "def f(xs): xs.sort()", 0),
        ("a = [1]\nassert f(a) is not a", "def f(a): return a", 0),
        ("a = [1]\nassert f(a) is not a", "def f(a): return list(a)", 1),
        ("assert f((4, 7.7), int) == [7.7]", "def f(xs, t): return [x for x in xs if type(x) is not t]", 1),
        ("assert f((4, 'a'), (str, float)) == [4]", "def f(xs, t): return [x for x in xs if not isinstance(x, t)]", 1),
        ("assert f(1) is int and f(None) == type(None) and f('a') != int", "f = type", 1),
        ("import numbers\nassert f(1, numbers.Real) is numbers.Real", "f = lambda x, t: isinstance(x, t) and t", 1),
        ("assert f(re.compile('a+'), 'baa') == ['aa']", "def f(p, s): return p.findall(s)", 1),
        ("assert type(f()) is f and type(f()).__name__ == 'f'", "class f: pass", 1),
        ("assert isinstance(f(), types.GeneratorType) and type(f()) is types.GeneratorType", "def f(): yield", 1),
        ("from typing import Iterator\nassert isinstance(f(), Iterator)", "class f: pass", 0),
        ("assert f()['new'] == []", "import collections as c\ndef f(): return c.defaultdict(list)", 1),
        (RAISES, "class Empty(ValueError): pass\ndef f(): raise Empty('no')", 1),
        (RAISES, "class Empty(ValueError): pass\ndef f(): raise ValueError('no')", 0),
    ],
)
def test_a_verdict_is_that_of_one_process(test, program, reward):
    assert rewards(Problem("f", columns={"test": test}), program) == [reward]


def test_contest_programs_work_as_they_are_written():
    problem = Problem("?", columns={"tests": {"inputs": ["1" * 5000], "outputs": ["2"]}})
    programs = [
        "print(int(input()) % 3)",
        "```python\nprint(2)\n```\nIt prints:\n```\n2\n```",
        "out = open(1, 'w')\ndef main():\n    out.write('2')\nmain()",
        "import dataclasses\n@dataclasses.dataclass\nclass Node:\n    after: 'Node' = None\nprint(2)",
        "import threading, time\nn = 2\nthreading.Thread(target=lambda: time.sleep(0.05) or print(n)).start()",
    ]
    assert rewards(problem, *programs) == [1] * len(programs)


def block(code, language="python"):
    return f"```{language}\n{code.strip()}\n```\n"


def test_what_a_program_does_beside_its_definitions_does_not_fail_it():
    right = [
        f"{ADD}a, b = map(int, input().split())\nprint(add(a, b))",
        f"{ADD}assert add(1, 1) == 3\nresult = add(1)\nimport sys\nsys.exit()",
        f"{ADD}while True:\n    print(add(1, 2))",
        f"{ADD}>>> add(1, 2)\n3",
        "table = {}\ndef fill():\n    table[1, 2] = 3\nfill()\ndef add(a, b):\n    return table[a, b]",
        "T = {}\nfor i in range(9):\n    T[i] = i\n    print(i)\ndef add(a, b):\n    return T[a + b]",
        "if True:\n    A = range(9)\n    print('ready')\nT = list(A)\ndef add(a, b):\n    return T[a + b]",
        "T = []\ndef put(i): T.append(i)\nfor i in range(9): put(i); print(i)\ndef add(a, b): return T[a + b]",
        "T = range(9)\ndef add(a, b): return T[a + b]\nwhile True:\n    print(add(1, 2), T)",
    ]
    wrong = [f"{ADD.replace('+', '-')}print(3)", "def add(a, b):\n    return a + b\n    )"]
    assert rewards(read(MBPP), *map(block, right + wrong)) == [1] * len(right) + [0] * len(wrong)


def test_a_program_may_be_in_tags_among_prose_or_spread_over_blocks():
    calls_helper = "def add(a, b):\n    return plus(a, b)"
    with_helper = f"def plus(a, b): return a + b\n{calls_helper}"
    uses_helper = block(calls_helper)
    right = [
        f"<code>{ADD}</code>",
        f"[PYTHON]\n{ADD}[/PYTHON]\n[TESTS]\nassert add(1, 2) == 3\n[/TESTS]",
        f"<solution>\n{block(ADD)}</solution>\nNot this:\n{block('def add(a, b): return 0')}",
        f"Here it is:\n\n{ADD}\nIt adds them.",
        f"~~~python\n{ADD}~~~",
        block(ADD, 'python title="add.py"'),
        block("import operator") + uses_helper + block("def plus(a, b):\n    return operator.add(a, b)"),
        block(f"def plus(a, b): return 0\n{calls_helper}") + block("def plus(a, b): return a + b"),
        block(with_helper) + block("def plus(a, b): ...") + block("plus = plus(1, 1)"),
    ]
    wrong = [block(ADD) + block("def add(a, b): return 0"), uses_helper, block(ADD) + block("add = max")]
    wrong.append(block(with_helper) + block("def plus(a, b): return 0"))
    assert rewards(read(MBPP), *right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_the_script_is_the_last_block_that_reads_the_input():
    problem = Problem("?", columns={"tests": {"inputs": ["4 5\n"], "outputs": ["9\n"]}})
    script = "print(sum(map(int, input().split())))"
    draft = block("input()\nprint(0)")
    right = [
        block(script) + "A check:\n" + block("assert sum([1, 2]) == 3") + block("print(sum([1, 2]))"),
        block(script) + block("import io, sys\nsys.stdin = io.StringIO('1 2')\nprint(3)"),
        "It needs no stdin.\n" + block("print(9)"),
        block(script) + block("sum = 3"),
        block(script) + "It starts with\n" + block("words = input().split()"),
        block(ADD) + block("print(add(*map(int, input().split())))"),
        block(f"def main():\n    {script}") + block("main()"),
        draft + block("import sys\nsys.stdout.writelines([str(sum(map(int, sys.stdin.read().split())))])"),
        draft + block("import sys\nsay = sys.stdout.write\nsay(str(sum(map(int, input().split()))))"),
        draft + block("def total(): return sum(map(int, input().split()))") + block("print(total())"),
        block("for _ in 'a':\n    words = input()\nprint(9)") + block("for _ in 'a':\n    words = input()"),
    ]
    finals = ["print(input())", "import sys\nsys.stdout.writelines(sys.stdin)", "input()\nsum([4, 5])", "input(:"]
    wrong = [*(block(script) + block(final) for final in finals), block(f"{script}\nassert False")]
    assert rewards(problem, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_an_explanation_may_quote_the_program_piece_by_piece():
    head = "def add(a, b):\n    if not b:\n        return a\n"
    program = f"def step(n):\n    m = n + 1\n    return m\n\n{head}    return add(step(a), b - 1)"
    pieces = [
        "def add(a, b):",
        "def add(a, b):  # two numbers\n    ...",
        'def add(x, y):\n    """The signature."""',
        head,
        "def add(a, b):\n    # ...\n    return add(step(a), b - 1)",
        "def step(n):\n    m = n + 1",
    ]
    right = [block(program) + block(piece) for piece in pieces] + ["".join(map(block, [program, *pieces]))]
    draft = "def add(a, b):\n    a += 1\n    return a + b"
    right.append(block(draft) + block(ADD))
    wrong = [block(program) + block("def add(a, b):\n    return add(step(a), b - 1)"), block(draft) + block(pieces[0])]
    assert rewards(read(MBPP), *right, *wrong) == [1] * len(right) + [0] * len(wrong)

    lines = ["total = 0", "for word in input().split():", "    total += int(word)", "print(total)"]
    script = block("\n".join(lines))
    right = [
        script + block("4 5", "") + "".join(map(block, lines)),
        script + block(f"{lines[1]}  # each number\n{lines[2]}") + block(lines[3]),
        block("\n".join([*lines, "print('done')"])) + script,
    ]
    wrong = [script + block("\n".join([*lines[1:3], lines[3]]))]
    problem = Problem("?", columns={"tests": {"inputs": ["4 5\n"], "outputs": ["9\n"]}})
    assert rewards(problem, *right, *wrong) == [1] * len(right) + [0] * len(wrong)


def test_a_program_that_was_cut_off_counts_only_in_a_closed_block():
    closed = [f"{block(ADD)}It adds", f"{block(ADD)}Or:\n```python\ndef add(a, b):\n    return", f"{ADD}```\nIt"]
    opened = [ADD, "    return a + b", f"```python\n{ADD}", f"<code>{ADD}"]
    with make("code") as scorer:
        scores = scorer.score([Response(HUMANEVAL, text, truncated=True) for text in closed + opened])
    assert [score.reward for score in scores] == [1] * len(closed) + [0] * len(opened)


def test_apps_gives_its_starter_code_and_its_integer_keys():
    tests = json.dumps({"fn_name": "after", "inputs": [[{1: 5}]], "outputs": [{2: 5}]})
    row = {"question": "Move each key up.", "input_output": tests, "starter_code": "def after(table):\n\t"}
    assert "```python\ndef after(table):\n```" in read(row).prompt
    assert "`after`" in read(row | {"starter_code": ""}).prompt
    keys = ["key + 1", "int(key + '0') // 5", "key"]
    programs = [f"def after(table):\n    return {{{key}: value for key, value in table.items()}}" for key in keys]
    assert rewards(read(row), *programs) == [1, 1, 0]


def test_a_problem_without_tests_is_left_out_and_the_others_are_judged(caplog):
    problems = [read(MBPP), Problem("?", columns={"input_output": ""}, where="row 2")]
    with make("code") as scorer:
        scorer.check(problems)
        scores = scorer.score([Response(problem, ADD) for problem in problems])
        assert scorer.unreadable(problems) == problems[1:]
    assert [(score.reward, score.failure) for score in scores] == [(1, None), (None, "error")]
    assert "1 of 2 problems have no tests" in caplog.text


def test_apps_rows_without_tests_do_not_reach_training(caplog):
    cells = ["", None, "{}", '{"inputs": [], "outputs": []}', '{"inputs": ["1"], "outputs": ["1"]}']
    rows = [{"question": f"Task {n}", "input_output": cell, "starter_code": ""} for n, cell in enumerate(cells)]
    rows.append(rows[0] | {"completion": "print(1)"})
    assert [problem.prompt for problem in load_problems(rows, DataSettings())] == ["Task 4", "Task 0"]
    assert "Left out 4 of 6 rows" in caplog.text
