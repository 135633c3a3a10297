"""`turnout layout`, with its tables and pictures."""

from xml.etree import ElementTree

import pytest
import typer
from typer.testing import CliRunner

from turnout.dsl.core import Layout, Swizzle
from turnout.dsl.errors import Error
from turnout.tools.cli.layout import layout

SVG = "{http://www.w3.org/2000/svg}"


def run(*args, stdin=None):
    app = typer.Typer()
    app.command()(layout)
    result = CliRunner().invoke(app, [str(arg) for arg in args], input=stdin, catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def cell_texts(document):
    return [text.text for text in ElementTree.fromstring(document).iter(f"{SVG}text") if text.get("fill") == "black"]


def test_prints_only_the_result():
    assert run("complement((_2,_2):(_1,_6), _24)") == "(_3,_2):(_2,_12)\n"


def test_standard_input():
    assert run("-", stdin=b"\xef\xbb\xbfsize(_4:_1)\r\n\r\n  \ncosize(4:_2)") == "_4\n7\n"
    assert run("-", stdin="") == ""


@pytest.mark.parametrize(
    ("expression", "table"),
    [
        ("(_2,_3):(_10,_1)", "  |  0  1  2\n--+---------\n0 |  0  1  2\n1 | 10 11 12\n"),
        ("3:-1", "  |  0  1  2\n--+---------\n0 |  0 -1 -2\n"),
        ("(2,2,2):(4,2,1)", "  | 0 1 2 3\n--+--------\n0 | 0 2 1 3\n1 | 4 6 5 7\n"),
        ("Sw<1,0,1> o _0 o (_2,_2):(_2,_1)", "  | 0 1\n--+----\n0 | 0 1\n1 | 3 2\n"),
    ],
)
def test_table(expression, table):
    assert run(expression, "--table") == f"{expression}\n{table}"


def test_thread_value_table():
    rows = run("((_2,_2),_2):((_2,_0),_1)", "--tv", "2x3").splitlines()[3:]
    assert [row.split()[2:] for row in rows] == [["T0V0+", "T1V0+", "."], ["T0V1+", "T1V1+", "."]]


def test_svg(tmp_path):
    file = tmp_path / "picture.svg"
    assert run("Sw<1,0,1> o (_2,_2):(_2,_1)", "--svg", file) == "Sw<1,0,1> o _0 o (_2,_2):(_2,_1)\n"
    assert cell_texts(file.read_text()) == ["0", "1", "3", "2"]
    run("(_2,_2):(_2,_1)", "--svg", file, "--tv", "2x2")
    assert cell_texts(file.read_text()) == ["T0V0", "T1V0", "T0V1", "T1V1"]


def test_notebook():
    assert cell_texts(Layout((2, 2))._repr_svg_()) == ["0", "2", "1", "3"]
    assert cell_texts((Swizzle(1, 0, 1) @ Layout(4))._repr_svg_()) == ["0", "1", "3", "2"]
    assert Layout((1024, 1024))._repr_svg_() is None


@pytest.mark.parametrize(
    ("args", "stdin", "message"),
    [
        (["-"], "_4:_1\n\n_4:\n", "line 3: column 4: expected an integer"),
        (["-"], b"_4:\xff", "line 1: column 4: expected an integer"),
        (["-"], " " * 10**5 + "4", "line 1: the expression is longer than 4096 characters"),
        (["-", "--svg", "a.svg"], "_4:_1\n_2:_1", "line 2: --svg draws one layout, and this is a second"),
        (["size(_4:_1)", "--table"], None, "a table or a picture needs a layout, but the result is _4"),
        (["(1000000,1000000):(1,1)", "--table"], None, "holds from 1 to 32768 cells, but"),
        (["_0:_1", "--table"], None, "but _0:_1 has 0"),
        (["_4:_1", "--svg", "missing/a.svg"], None, "cannot write missing/a.svg: No such file or directory"),
        (["_4:_1", "--tv", "four"], None, "--tv takes a tile's rows and columns, such as 16x8, not 'four'"),
        (["_4:_1", "--tv", "2x2"], None, "a thread-value layout has two modes, but _4:_1 has 1"),
        (["(_2,_2):(_1,_2)", "--tv", "3x1"], None, "puts value 1 of thread 1 at 3, outside a tile of 3x1"),
        (["(_2,_2):(_1,_2)", "--tv", "99999x99999"], None, "but a tile of 99999x99999 has 9999800001"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_refusals(args, stdin, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(Error) as caught:
        run(*args, stdin=stdin)
    assert message in str(caught.value)
