import contextlib
import json
import sqlite3

import looping
import pytest
from scoring import graded, make

from rollwise import RollwiseError
from rollwise.cli import main
from rollwise.data.load import fingerprint, load_problems
from rollwise.data.settings import DataSettings
from rollwise.rewards.scorer import Response
from rollwise.rewards.verifiers.sql.extract import extract_query
from rollwise.rewards.verifiers.sql.results import Expected, ordering

TABLE = "CREATE TABLE pets (name TEXT, age INTEGER)"
ROW = {"db_id": "zoo", "question": "Which pets?", "query": "SELECT name, age FROM pets", "sql": {"select": []}}


@pytest.fixture
def spider(tmp_path):
    """Returns the problem with a gold query. The folder's name needs quoting in a URI."""
    folder = tmp_path / "spider #1?"
    (folder / "database/zoo").mkdir(parents=True)
    with contextlib.closing(sqlite3.connect(folder / "database/zoo/zoo.sqlite")) as database:
        database.executescript(
            f"{TABLE}; INSERT INTO pets VALUES ('b;', 2), ('a', 3), ('a', 3), (CAST(x'ff' AS TEXT), NULL);"
        )

    def problem(query=ROW["query"]):
        (folder / "dev.json").write_text(json.dumps([ROW | {"query": query}]))
        return load_problems(folder / "dev.json", DataSettings())[0]

    problem.folder = folder
    return problem


def rewards(problem, *texts, **limits):
    return [score.reward for score in graded("sql", problem, *texts, **limits)]


def test_results_are_compared_and_not_texts(spider):
    problem = spider()
    assert TABLE in problem.prompt and "Which pets?" in problem.prompt and problem.answer == ROW["query"]
    right = [
        "select * from pets",
        "Select the pets:\n```sql\n-- it's all; really\nSELECT age * 1.0, name FROM pets ORDER BY age;\n```\nDone.",
        "Here it is.\nWITH p AS (SELECT * FROM pets WHERE name != ';')\nSELECT * FROM p\n\nThat is all.",
        "<think>SELECT 1</think><answer>SELECT * FROM pets; DROP TABLE pets</answer>",
    ]
    wrong = ["SELECT DISTINCT * FROM pets", "SELECT name FROM pets", "SELECT * FROM pets, pets", "SELECT FROM", "No."]
    assert rewards(problem, *right, *wrong) == [1] * len(right) + [0] * len(wrong)
    ordered = spider("SELECT name FROM pets ORDER BY age")
    assert rewards(ordered, "SELECT name FROM pets ORDER BY 2 * age", "SELECT name FROM pets") == [1, 0]


def test_columns_may_move_only_all_together():
    assert Expected(2, [(3, ["12", "23", "31"])]).admits(2, ["21", "13", "32"])
    assert not Expected(2, [(2, ["1a", "2b"])]).admits(2, ["1b", "2a"])
    assert not ordering("SELECT 'order by' FROM (SELECT max(a) FROM t ORDER BY a) -- order by a")


def test_a_query_can_only_read_and_has_limits(spider, tmp_path):
    """The gold's result is empty, as that of a statement which is no query would be."""
    problem = spider("SELECT * FROM pets WHERE 0")
    before = problem.database.read_bytes()
    statements = [
        "DELETE FROM pets",
        "DELETE FROM pets WHERE 0 RETURNING name, age",
        f"ATTACH '{tmp_path}/new.db' AS other",
        f"VACUUM INTO '{tmp_path}/new.db'",
        "PRAGMA table_info(none)",
        "-- nothing",
        "SELECT 1, 2 WHERE length(hex(zeroblob(200000000))) < 0",
    ]
    assert rewards(problem, *(f"```sql\n{text}\n```" for text in statements), memory_gb=0.25) == [0] * len(statements)
    assert problem.database.read_bytes() == before and not (tmp_path / "new.db").exists()
    slow = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n LIMIT 50000000) SELECT i FROM n WHERE i < 0"
    scores = graded("sql", problem, slow, "SELECT 1, 2 WHERE 0", seconds=1.5)
    assert [(score.reward, score.failure) for score in scores] == [(0, "timeout"), (1, None)]


def test_a_gold_that_fails_is_named_and_judges_nothing(spider, caplog):
    problem = spider("SELECT colour FROM pets")
    assert make("sql").unreadable([problem, spider()]) == [problem]
    assert rewards(problem, "SELECT colour FROM pets") == [None] and "no such column: colour" in caplog.text


def test_databases_may_lie_elsewhere_and_a_missing_one_is_named(spider, tmp_path, capsys):
    before = spider()
    (spider.folder / "database").rename(tmp_path / "moved")
    with pytest.raises(RollwiseError, match=r"no database .*zoo\.sqlite.*--dataset\.databases"):
        spider()
    moved = load_problems(spider.folder / "dev.json", DataSettings(databases=tmp_path / "moved"))
    assert fingerprint(moved) == fingerprint([before])
    rows = looping.write_rows(tmp_path / "rows.jsonl", [ROW | {"response": "SELECT * FROM pets"}])
    main(["grade", rows, "--reward", "sql", "--dataset.databases", str(tmp_path / "moved"), "--json"])
    assert json.loads(capsys.readouterr().out)["reward"] == 1
    with pytest.raises(RollwiseError, match="needs a database"):
        looping.train("no-such-model", tmp_path / "run", "sql")


def test_a_query_is_found_beside_its_output_on_one_line_and_after_a_comment(spider):
    query = "SELECT name FROM pets"
    texts = [f"```sql\n{query}\n```\nIt gives:\n```\nx\n```", f"```sql {query}```", f"```\n/* a; b */ {query}\n```"]
    assert rewards(spider(query), *texts) == [1, 1, 1]


@pytest.mark.parametrize(
    "text",
    [
        "<solution>\n{}\n</solution>",
        "<sql>SELECT 1</sql> That was a trial.\n<solution>{}</solution>\n```sql\nSELECT 2\n```",
        "<final_sql>{}</final_sql>",
        "<reply>{}</reply>",
        "[SQL]{}[/SQL]",
        "SQL: {}",
        '{{"sql": "{}"}}',
        "Steps: select rows first.\n{}",
        "Use `{}` for that.",
        "Select the names:\n{}",
        "\\boxed{{{}}}",
        "```sql\nSELECT 1\n```\nRather: \\boxed{{{}}}",
        "```sql\nSELECT 1\n```\nRather: ```sql {}```",
        "```sql\n{}\n```\nIt gives:\n```sql\nname\n----\nRex\n```\nSee\n```sql\npets\n```",
        "```sql\n{}\n```\nYou could add:\n```sql\nORDER BY name\n```\nSo \\boxed{{Rex}}",
        "```postgresql\n{}\n```\nThis speeds it up:\n```sql\nCREATE INDEX i ON pets (name)\n```",
    ],
)
def test_a_query_is_found_however_it_is_marked(text):
    assert extract_query(text.format("SELECT name FROM pets")) == "SELECT name FROM pets"


@pytest.mark.parametrize(
    ("fence", "final"),
    [
        ("sql", "SELCT 1"),
        ("", "SELCT name FROM pets"),
        ("sql", "(SELECT 1)"),
        ("sql", "VALUES (1)"),
        ("", "WITH `t` AS (SELECT 1) SELECT * FROM t"),
        ("", 'WITH "t" AS NOT MATERIALIZED (SELECT 1) SELECT 2'),
    ],
)
def test_the_final_query_counts_and_never_a_draft(fence, final):
    for draft in ("```sql\nSELECT name FROM pets\n```", "I use `SELECT COUNT(*)`."):
        assert extract_query(f"{draft}\nFinal:\n```{fence}\n{final}\n```") == final


def test_a_query_that_was_cut_off_counts_only_in_a_closed_block(spider):
    texts = ["```sql\n{}\n```\nOr:\n```sql\nSELECT 1", "<sql>{}</sql> It", "```sql\n{}", "<sql>{}", "{}"]
    with make("sql") as scorer:
        scores = scorer.score([Response(spider(), text.format(ROW["query"]), truncated=True) for text in texts])
    assert [score.reward for score in scores] == [1, 1, 0, 0, 0]


def test_virtual_tables_can_be_read(spider):
    problem = spider("SELECT value FROM json_each('[2, 3]')")
    with contextlib.closing(sqlite3.connect(problem.database)) as database:
        database.executescript("CREATE VIRTUAL TABLE notes USING fts5(text); INSERT INTO notes VALUES ('a'), ('a b');")
    texts = ["SELECT atom FROM json_tree('[3, 2]') WHERE atom", "SELECT rowid + 1 FROM notes WHERE notes MATCH 'a'"]
    assert rewards(problem, *texts, "SELECT key FROM json_each('[2, 3]')") == [1, 1, 0]


@pytest.mark.parametrize(
    ("ending", "right", "wrong"),
    [
        ("ORDER BY rank; -- all", ["abcd", "acbd"], ["bacd", "abdc", "abbd"]),
        ("ORDER BY rank, name DESC", ["acbd"], ["abcd"]),
        ("ORDER BY rank LIMIT 2", ["ab", "ac"], ["ad", "bc", "abc"]),
        ("ORDER BY rank LIMIT 2 OFFSET 2", ["bd", "cd"], ["bc"]),
        ("ORDER BY rank DESC LIMIT 1, 1", ["b", "c"], ["d"]),
    ],
)
def test_tied_rows_may_come_in_any_order(spider, ending, right, wrong):
    ranks = "WITH ranks(name, rank) AS (VALUES ('a', 1), ('b', 2), ('c', 2), ('d', 3))"
    texts = [f"SELECT value FROM json_each('{json.dumps(list(names))}')" for names in right + wrong]
    assert rewards(spider(f"{ranks} SELECT name FROM ranks {ending}"), *texts) == [1] * len(right) + [0] * len(wrong)


def test_an_empty_result_has_a_width(spider):
    assert rewards(spider("SELECT name FROM pets WHERE 0"), "SELECT age FROM pets LIMIT 0", "SELECT 1, 2 WHERE 0") == [
        1,
        0,
    ]


@pytest.mark.parametrize(
    "query",
    [
        "SELECT name\n\nFROM pets -- All. Then some:\n\nWHERE age > 2",
        "WITH old AS (\n  SELECT * FROM pets\n)\n\nselect name from old where name != 'Dr. No\n'",
    ],
)
@pytest.mark.parametrize(
    "prose",
    [
        "",
        "\nThis lists the old ones.",
        "\nIt's short; isn't it?",
        "\n\nWhere ages are missing, it skips the pet.\nOrder does not matter.",
        "\n**Explanation:**\n- `SELECT` picks the names",
        "\n\nAnd that is it.",
        ". That lists them.",
        ".",
        "\n\nSELECT 2",
    ],
)
def test_a_bare_query_ends_where_prose_begins(query, prose):
    assert extract_query(f"Here it is:\n{query}{prose}") == query


@pytest.mark.parametrize("clause", ["WHERE age >", "\nwhere age is is 2", "WHER age > 2", ", )"])
def test_a_faulty_clause_is_not_taken_for_prose(clause):
    assert extract_query(f"SELECT name FROM pets\n{clause}").endswith(clause)
