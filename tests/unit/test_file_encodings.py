"""Files as people and their programs save them."""

import os

import pytest

from clustertool import InputError
from clustertool.api.metrics import read_file
from clustertool.config.cluster_file import read_cluster
from clustertool.config.sweep_file import read_sweep
from clustertool.model.space import texts, typed
from clustertool.report.ranking import ranking
from clustertool.results.ranking import Results

CLUSTER = """\
name: a
provider: aws
workers:
  count: 1000
  on_demand_fallback: true
  max_price: 0.5
timeouts: {launch: 90m}
setup:
  - |
    pip install \\
      café
"""
SWEEP = "command: python t.py {{args}}\n"
ROWS = [
    {"lr": "1.00E-05", "version": "3.10", "id": "007", "note": 'a "b", c; é'},
    {"lr": "0.1", "version": "no", "id": "TRUE", "note": "two\nlines"},
]
COMMAS = 'lr,version,id,note\n1.00E-05,3.10,007,"a ""b"", c; é"\n0.1,no,TRUE,"two\nlines"\n'
SEMICOLONS = 'lr;version;id;note\n1.00E-05;3.10;007;"a ""b"", c; é"\n0.1;no;TRUE;"two\nlines"\n'
TABS = 'lr\tversion\tid\tnote\n1.00E-05\t3.10\t007\t"a ""b"", c; é"\n0.1\tno\tTRUE\t"two\nlines"\n'


def save(project, name, content):
    path = project.folder / name
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def sweep_of(project, table, keys=""):
    save(project, "t.csv", table)
    return read_sweep(save(project, "s.yaml", f"{SWEEP}trials: t.csv\n{keys}"))


def settings(sweep, form=texts):
    return [form(setting) for setting in sweep.space.combinations()]


def hosts_in(project, text, keys=""):
    save(project, "machines", text)
    file = save(project, "c.yaml", f"name: a\nprovider: ssh\nhosts_file: machines\n{keys}")
    return read_cluster(file).hosts


@pytest.mark.parametrize(
    "saved",
    [
        *(CLUSTER.encode(encoding) for encoding in ("utf-8-sig", "utf-16", "utf-32")),
        *(CLUSTER.replace("\n", end) for end in ("\r\n", "\r")),
        CLUSTER.replace("\n", "  \n", 10),
        CLUSTER.replace("\n", "\t\n", 9),
        CLUSTER.replace("\n", "\t# why\n\t\n", 8),
        CLUSTER.replace(": ", ":\t"),
        CLUSTER.rstrip(),
        f"%YAML 1.1\n---\n{CLUSTER}...\n",
        CLUSTER.replace("  count: 1000", "  <<: &size {count: 1000}"),
        *(CLUSTER.replace("1000", count) for count in ("1_000", "1e3", "'1000'", "1000.0")),
        *(CLUSTER.replace("true", word) for word in ("yes", "On", "TRUE", '"true"')),
        *(CLUSTER.replace("0.5", price) for price in ("5e-1", ".5", "'0.50'", "$0.5")),
        *(CLUSTER.replace("90m", time) for time in ("5_400", "1.5H", "1h30m", "90 minutes")),
        CLUSTER.replace("\n  - |", " |"),
        CLUSTER.replace("workers", "\ufeffworkers").replace("aws", "AWS"),
    ],
)
def test_a_file_means_the_same_however_it_was_saved(project, saved):
    plain = read_cluster(save(project, "c.yaml", CLUSTER))
    assert (plain.worker_count, plain.timeouts.launch_s) == (1000, 5400)
    assert read_cluster(save(project, "c.yaml", saved)) == plain


@pytest.mark.parametrize("style", ["", ">-\n  "])
def test_a_backslash_continues_a_line_that_yaml_folds(project, style):
    file = save(project, "s.yaml", f"command: {style}python t.py \\\n  --lr 1 \\ \n  a\\ b")
    assert read_sweep(file).plan.command.text == "python t.py --lr 1 a\\ b"


def test_values_keep_their_tabs_commas_and_escapes(project):
    values = "{a: [0,1], b: [000,001], c: '0,1', d: \"\\ud83d\\ude00\t\"}"
    sweep = read_sweep(save(project, "s.yaml", f"{SWEEP}parameters: {values}"))
    assert settings(sweep)[-1] == {"a": "1", "b": "001", "c": "0,1", "d": "😀\t"}
    sweep = read_sweep(save(project, "s.yaml", f"{SWEEP}parameters:\n  layers: 128,256"))
    assert settings(sweep) == [{"layers": "128,256"}]
    assert sweep.notices[0].startswith("s.yaml:3: `128,256` is one value")


def test_paths_may_start_at_home_and_hold_spaces_and_accents(project, monkeypatch):
    monkeypatch.setenv("HOME", str(project.folder))
    project.write("mes données/été 1.csv", "n\n1\n")
    project.write("conf/s.yaml", f"{SWEEP}trials: [~/mes données/été 1.csv, more.csv, {{n: 3}}]")
    project.write("conf/more.csv", "n\n2\n")
    assert settings(read_sweep("~/conf/s.yaml"), typed) == [{"n": 1}, {"n": 2}, {"n": 3}]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("parameters:\n  lr: 0,1", "decimal point"),
        ("parameters:\n  lr: [0,1, 0,2]", "decimal point"),
        ("parameters:\n  lr: [0,001]", "decimal point"),
        ("parameters:\n  n: [10,000, 20,000]", "decimal point"),
        ("parameters:\n  lr: {min: 0,1, max: 1}", "decimal point"),
        ("\nstall_after: 1,5h", "decimal point"),
        ("\nstall_after: 1h30", "a duration"),
        ("\nrun_cap: 1.000", "no point in it"),
        ("parameters:\n\t lr: 1", "not tabs"),
        ("\nbefore: [gpu[1-2]]", "quotes around"),
        ("\n---\nname: b", "Remove the `---`"),
        ('\nname: "\\ud800"', "half a character"),
        ("\ntrials: 20", "`run_cap`"),
        ("\ntrials: t.xlsx", "a .csv file"),
        ("\ntrials: none.csv", "does not exist"),
        ("\ndecimal_comma: yes", "does nothing without"),
    ],
)
def test_what_is_ambiguous_gets_its_line_and_its_cause(project, text, cause):
    with pytest.raises(InputError, match=r"^s\.yaml:3: ") as refusal:
        read_sweep(save(project, "s.yaml", SWEEP + text))
    assert cause in str(refusal.value)


def test_a_file_may_come_through_a_pipe():
    read_end, write_end = os.pipe()
    os.write(write_end, SWEEP.encode())
    os.close(write_end)
    assert read_sweep(f"/dev/fd/{read_end}").plan.names == {"args"}
    os.close(read_end)


@pytest.mark.parametrize(
    ("saved", "notice"),
    [
        (COMMAS.replace("\n", "\r\n").encode("utf-8-sig"), ""),  # Excel's CSV UTF-8
        (TABS.replace("\n", "\r\n").encode("utf-16"), ""),  # its Unicode Text
        (COMMAS.replace("\n", "\r"), ""),
        (SEMICOLONS, ""),
        (f"sep=;\n{SEMICOLONS}", ""),
        (COMMAS.rstrip(), ""),  # Google Sheets
        (COMMAS.replace("lr,version,id,note", '"lr","version","id","note"'), ""),  # LibreOffice
        (f"Table 1\n{SEMICOLONS}", "t.csv:2: these are the names"),  # Numbers
        (f"Sweep,,,\nMade by,me,,\n,,,\n{COMMAS}", "t.csv:4: these are the names"),
        (COMMAS.replace('"\n', '",,\n,,,,,\n\n').replace("note\n", "note,,\n"), ""),
        ("," + COMMAS.replace("\n1", "\n,1").replace("\n0", "\n,0"), ""),
        (COMMAS.replace("3.10,007,", " 3.10 , 007, ") + "# more soon\nlr,version,id,note\n", ""),
    ],
)
def test_a_table_is_read_as_a_spreadsheet_saves_it(project, saved, notice):
    sweep = sweep_of(project, saved)
    assert settings(sweep) == ROWS
    assert [text[: len(notice)] for text in sweep.notices] == [notice] * bool(notice)
    assert list(settings(sweep, typed)[0].values())[:3] == [1e-5, 3.1, "007"]


CODE_PAGES = {"cp1252": "café", "cp1250": "łódź", "cp1251": "щит", "cp932": "表示", "gbk": "汉字"}


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
@pytest.mark.parametrize(("encoding", "word"), CODE_PAGES.items())
def test_a_code_page_is_named_and_never_guessed(project, encoding, word, line_end):
    saved = line_end.join(["n,word", "1,a", f"2,{word}", ""]).encode(encoding)
    with pytest.raises(InputError, match=r"^t\.csv:3: is not UTF-8\. .*`encoding`"):
        sweep_of(project, saved)
    sweep = sweep_of(project, saved, f"encoding: {encoding}")
    assert (settings(sweep)[1]["word"], sweep.notices) == (word, ())


@pytest.mark.parametrize("marked", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_byte_order_mark_outranks_the_key(project, marked):
    sweep = sweep_of(project, "word\n汉字\n".encode(marked), "encoding: cp1252")
    assert settings(sweep) == [{"word": "汉字"}]


@pytest.mark.parametrize(
    ("saved", "more", "refusal"),
    [
        (b"a\n1\n\x81\n", "encoding: cp1252", r"t\.csv:3: is not cp1252\. .*`encoding`"),
        ("a\né\n".encode(), "encoding: ascii", r"t\.csv:2: is not ascii\. .*`encoding`"),
        (b"\xef\xbb\xbfa\n\n\xe9\n", "encoding: cp1252", r"t\.csv:3: .*byte-order mark"),
        ("a\n上\n1".encode("utf-16")[:-1], "", r"t\.csv:3: is not UTF-16, .*byte-order mark"),
        ("a\n1\n".encode("utf-16-le"), "", r"t\.csv:1: holds NUL bytes\. .*`encoding`"),
        *(
            (b"a\n1\n", f"encoding: {name}", r"s\.yaml:\d: `encoding` .*such as cp1252")
            for name in ("ANSI", "base64", "idna", "undefined", '"a\\0"')
        ),
    ],
)
def test_a_table_that_is_not_in_its_encoding(project, saved, more, refusal):
    with pytest.raises(InputError, match=f"^{refusal}"):
        sweep_of(project, saved, more)


def test_encoding_needs_a_table():
    with pytest.raises(InputError, match="`encoding` does nothing without `trials"):
        read_sweep({"command": "ls", "encoding": "cp1252"})


@pytest.mark.parametrize("table", ["lr;n\n0,5;1\n", 'lr,n\n"0,5",1\n', "lr\n0,5\n"])
def test_the_sweep_file_says_what_a_comma_in_a_number_means(project, table):
    with pytest.raises(InputError, match=r"^t\.csv:2: .*decimal comma"):
        sweep_of(project, table)
    assert settings(sweep_of(project, table, "decimal_comma: true"))[0]["lr"] == "0.5"
    assert settings(sweep_of(project, table, "decimal_comma: false"))[0]["lr"] == "0,5"


def test_an_empty_cell_sets_no_parameter_and_parameters_multiply_the_rows(project):
    sweep = sweep_of(project, "a,b\n1,\n", "parameters: {c: [1, 2]}")
    assert settings(sweep) == [{"a": "1", "c": "1"}, {"a": "1", "c": "2"}]
    assert sweep.notices == ("t.csv:2: `b` is empty. An empty cell sets no parameter.",)
    with pytest.raises(InputError, match=r"^t\.csv:2: this setting lacks `b`"):
        read_sweep({"command": "echo {{b}}", "trials": ["t.csv", {"b": 1}]})


@pytest.mark.parametrize(
    ("table", "line", "cause"),
    [
        ("", 1, "no trials"),
        ("a,b\n,\n", 1, "no trials"),
        ("0.1,32\n0.2,64\n", 1, "The first row has the names"),
        ("learning rate,opt\nlow,adam\n", 1, "`learning rate` cannot name"),
        ("My sweep\nlearning rate;n\n1;2\n", 2, "`learning rate` cannot name"),
        ("a,a\n1,2\n", 1, "two columns"),
        (",a,b\n0,1,2\n", 1, "column 1 has values, but no name"),
        ('a,b\n"x\ny",2\n1,2,3\n', 4, "no name"),
        ('a,b\n1,"2\n3,4\n', 2, "quote is not closed"),
        ("a,b\n1,2\n\n1,2\n", 4, "listed twice"),
        ("a,b\n1,#DIV/0!\n", 2, "formula's error"),
        ('a,b\n1,"1,000.5"\n', 2, "thousands separator"),
        ('a,b\n1,"1,000"\n', 2, "If it means 1000"),
        ("a;b\n1;1 000\n", 2, "thousands separator"),
    ],
)
def test_a_bad_table(project, table, line, cause):
    with pytest.raises(InputError, match=rf"^t\.csv:{line}: ") as refusal:
        sweep_of(project, table)
    assert cause in str(refusal.value)


@pytest.mark.parametrize(
    ("text", "hosts"),
    [
        ("me@a:2222\nb:22 ubuntu\n", [("a", "me", 2222, None), ("b", "ubuntu", 22, None)]),  # pssh
        ("a slots=4 max_slots=8\nb max-slots=2", [("a", None, None, 4), ("b", None, None, 2)]),
        ("a\tSlots = 4 port=2222 user=u1 # Open MPI\n", [("a", "u1", 2222, 4)]),
        ("a\nb\na\na\n", [("a", None, None, 3), ("b", None, None, None)]),  # PBS
        ("w-[1-2] slots=8\n", [("w-1", None, None, 8), ("w-2", None, None, 8)]),
        ("me@[fd00::1]:2222 slots=2\n", [("fd00::1", "me", 2222, 2)]),
        ("fe80::1%eth0\n", [("fe80::1%eth0", None, None, None)]),
    ],
)
def test_host_files_of_other_programs(project, text, hosts):
    assert [(h.host, h.user, h.port, h.slots) for h in hosts_in(project, text)] == hosts


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("b 4", "`b slots=4`"),
        ("b:4", "If you mean slots"),
        ("10.0.0.2 worker-1", "a host or a user"),
        ("b gpus=2", "unexpected"),
        ("b slots=many", "a whole number"),
        ("me@b you", "given twice"),
        ("a slots=2", "listed twice"),
        ("fd00::1:22222", "[fd00::1]:2222"),
    ],
)
def test_a_bad_host_file(project, line, cause):
    with pytest.raises(InputError, match=r"^machines:2: ") as refusal:
        hosts_in(project, f"a\n{line}\n")
    assert cause in str(refusal.value)


def test_metrics_are_read_below_a_title(project):
    file = save(project, "m.csv", "Run 7;\r\nExported today;\r\n;\r\nEpoch;loss\r\n1;0,5\r\n2;0,25")
    assert [row["values"]["loss"] for row in read_file(file, None)] == [0.5, 0.25]


def test_a_search_that_has_drawn_nothing_has_no_table():
    assert ranking(Results("s", None, [])) == "s has no trials yet."
