"""The HTML report, in headless Chromium."""

import math
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st
from playwright.sync_api import expect, sync_playwright

from clustertool import InputError
from clustertool.model.sweeps import Attempt, AttemptEnd, Place, Pulse, StopReason
from clustertool.nodes.ship.revision import commit_of
from clustertool.nodes.ship.snapshots import Snapshot
from clustertool.nodes.ship.workdir import Entry
from clustertool.report.page_data import command_of, end_kind, thinned
from clustertool.report.plot import curves_figure
from tests.support.helpers import PATIENCE_S, wait_until_started
from tests.support.html_report import data_in
from tests.support.invented import CODE, invent, random_search

QUIET = (
    *("--disable-gpu", "--disable-quic", "--no-first-run", "--disable-sync"),
    *("--disable-background-networking", "--disable-component-update"),
)
HOSTILE = [
    "</script><script>window.hacked=1</script>",
    "<img src=x onerror='window.hacked=1'>",
    '<a href="/x">a</a>',
    "<b>b</b><br>&lt;",
    "%{x} $x^2$",
    "__proto__",
]


@pytest.fixture(scope="module")
def browser():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("there is no chromium on PATH")
    expect.set_options(timeout=PATIENCE_S * 1000)
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=path, args=QUIET)


@pytest.fixture
def show(browser):
    """Opens a file. The page must then ask for nothing else, and log no error."""
    context, faults = browser.new_context(viewport={"width": 1280, "height": 900}), []
    context.set_default_timeout(PATIENCE_S * 1000)

    def show(path):
        page, address = context.new_page(), path.absolute().as_uri()
        own = (address, "data:", "blob:")
        page.on("request", lambda r: r.url.startswith(own) or faults.append(r.url))
        page.on("console", lambda m: m.type == "error" and faults.append(m.text))
        page.on("pageerror", lambda error: faults.append(error.stack))
        page.goto(address)
        page.locator("body[data-ready], #about:has-text('could not')").wait_for()
        assert not faults
        return page

    yield show
    context.close()
    assert not faults


def column(page, title, table="#ranking"):
    place = page.locator(f"{table} th").all_text_contents().index(title) + 1
    return page.locator(f"{table} td:nth-child({place})").all_text_contents()


def sort_by(page, title):
    page.locator("#ranking th").get_by_role("button", name=title, exact=True).click()


def hover(page, chart, x, y):
    """Moves the mouse to a point of the data, and returns the lines of its label."""
    page.locator(chart).scroll_into_view_if_needed()
    page.mouse.move(0, 0)
    expect(page.locator(f"{chart} .hovertext")).to_have_count(0)
    spot = page.locator(chart).evaluate(
        """(chart, [x, y]) => {
            const box = chart.getBoundingClientRect(), {xaxis, yaxis} = chart._fullLayout;
            return [box.x + xaxis._offset + xaxis.c2p(x), box.y + yaxis._offset + yaxis.c2p(y)];
        }""",
        [x, y],
    )
    page.mouse.move(*spot)
    page.locator(f"{chart} .hovertext").wait_for()
    return page.locator(f"{chart} .hovertext tspan.line").all_text_contents()


def curves(page):
    return page.evaluate("byId('curves').data.filter(t => t.name).map(t => [t.name, t.y])")


def git(*words):
    identity = ["-c", "user.name=a", "-c", "user.email=a@example.org"]
    return subprocess.check_output(["git", *identity, *words], text=True).strip()


def test_a_real_sweep_is_reported_after_shutdown_with_its_commands_code_and_logs(project, show):
    project.write(
        "train.py",
        """
        import sys
        for epoch in 1, 2, 3:
            print(f"epoch={epoch} loss={float(sys.argv[1]) / epoch}")
        print("\\x1b[31mgot", sys.argv[2], "in", sys.argv[3].split("/")[-1])
        sys.exit(sys.argv[1] == "0.3")
        """,
    )
    git("init", "-q")
    git("add", ".")
    git("commit", "-qm", "first")
    cluster = project.local(0)  # its file is not committed, and is no code
    command = "python train.py {{lr}} {{tag}} {{checkpoint_dir}}"
    parameters = {"lr": [6, 3, 0.3], "tag": "it's $HOME"}
    sweep = {
        "name": "s",
        "command": command,
        "parameters": parameters,
        "metric": {"name": "loss", "goal": "minimize"},
    }
    cluster.submit(sweep).wait()
    assert cluster.shutdown(delete_storage=True).ok

    written = project.fab("report", "--cluster", "cluster.yaml")
    assert written.stdout == "clustertool-results/s/report.html\n"
    page = show(project.results / "s/report.html")
    assert column(page, "lr") == ["3", "6", "0.3"]
    assert column(page, "loss") == ["1", "2", "0.1"]
    assert column(page, "at") == ["epoch 3"] * 3
    assert column(page, "state") == ["succeeded", "succeeded", "failed"]
    expect(page.locator("#cost")).to_contain_text("Nothing is rented on local")
    page.locator("#ranking .link").first.click()
    assert page.inner_text("#trial-log").endswith("loss=1.0\ngot it's $HOME in checkpoints")
    for task in ("logs", "fetch"):
        assert f"fab {task} --cluster cluster.yaml --name s" in page.inner_text("#trial-body")
    assert page.inner_text("#trial-code").endswith(f"git commit {git('rev-parse', 'HEAD')}")
    again = subprocess.check_output(["bash", "-c", page.inner_text("#trial-command")], text=True)
    assert again.endswith("loss=1.0\n\x1b[31mgot it's $HOME in checkpoints\n")


def test_a_running_trials_log_comes_from_its_node(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    cluster = project.local(0, secrets=["TOKEN"])
    sweep = cluster.submit({"command": "echo key $TOKEN; echo started; sleep 777"})
    wait_until_started(sweep, 1)
    assert data_in(sweep.report())["trials"][0]["log"] == "key ***\nstarted"


def test_a_saved_log_stands_in_for_an_untold_end_without_its_secrets(project, monkeypatch):
    monkeypatch.setenv("TOKEN", "hunter2-hunter2")
    invent("s", [({"lr": 1}, [], {"state": "cancelled"})])
    sweep = project.local(0, secrets=["TOKEN"]).sweep()
    with sweep._context.store() as store:
        (attempt,) = store.attempts(sweep.name)
    log = project.write("attempt-1.log", "early\n" * 30 + "key hunter2-hunter2\n")
    with sweep._context.store() as store:
        store.mark_saved(attempt.key, log)
        store.commit()
    assert data_in(sweep.report())["trials"][0]["log"] == "early\n" * 19 + "key ***"
    monkeypatch.delenv("TOKEN")
    assert data_in(sweep.report())["trials"][0]["log"].startswith("Left out: TOKEN is not set")


def test_the_ranking_sorts_and_filters_and_the_curves_respond(project, show):
    def run(lr, size, *losses, **options):
        rows = [{"epoch": n, "loss": loss, "acc": n} for n, loss in enumerate(losses, 1)]
        return {"lr": lr, "size": size}, rows, options

    runs = [run(0.1, 16, 8, 2, 0.5), run(0.1, 128, 90, 20, 10, reclaimed=1)]
    runs += [run(1e-05, 16, 40, 9, 2), run(1e-05, 128, 4, math.nan, state="diverged")]
    invent("s", [*runs, run(3, 16, state="queued")])
    page = show(project.local().sweep().report("out"))

    assert column(page, "loss") == ["0.5", "2", "10", "nan", ""]
    sort_by(page, "size")
    assert column(page, "size") == ["16", "16", "16", "128", "128"]
    sort_by(page, "loss")
    sort_by(page, "loss")
    assert column(page, "loss") == ["10", "2", "0.5", "nan", ""]
    page.fill("#filter", "lr<0.01 succ")
    assert column(page, "#") == ["2"]
    expect(page.locator("#parameters-note")).to_contain_text("1 of 5 trials")
    page.fill("#filter", "")
    expect(page.locator("#parameters-note")).to_contain_text("3 of 5 trials")

    titles = "#curves .xtitle, #curves .ytitle"
    assert page.locator(titles).all_text_contents() == ["epoch", "loss"]
    said = hover(page, "#curves", 2, 20)
    assert said[:2] + said[3:] == ["loss 20", "epoch 2", "lr=0.1", "size=128"]
    lines = page.locator("#curves .scatterlayer .trace:has(.point)")
    page.locator("#curves .legendtoggle").first.click()
    expect(lines).to_have_count(3)
    page.locator("#ranking input").first.uncheck()  # the one whose loss is 10
    expect(lines).to_have_count(2)
    assert [name[:2] for name, _ in curves(page)[:2]] == ["#1", "#2"]
    page.check("#curve-log")
    assert page.evaluate("byId('curves')._fullLayout.yaxis.type") == "log"
    page.fill("#curve-smoothing", "0.5")
    assert curves(page)[0][1] == pytest.approx([8, 4, 2])
    assert curves(page)[2][1] == [4, None]
    page.select_option("#curve-metric", "acc")
    page.select_option("#curve-axis", "seconds")
    expect(page.locator(titles)).to_have_text(["seconds", "acc"])

    assert page.evaluate("byId('parameters').data[0].z") == [[2, 0.5], [None, 10]]
    assert hover(page, "#parameters", 1, 1)[0] == "loss 10, of 1 trial"
    x, y = page.evaluate("['x', 'y'].map(k => byId('timeline').data.at(-1)[k][0])")
    assert hover(page, "#timeline", x, y)[1] == "worker-2's machine was reclaimed"
    page.mouse.down()
    page.mouse.up()
    expect(page.locator("#trial-body")).to_contain_text("python train.py --lr=0.1 --size=128")
    expect(page.locator("#trial-code")).to_contain_text("a1a1, with uncommitted changes")


def test_hostile_values_names_and_logs_stay_text_in_every_chart(project, show):
    metric, name = "<i>loss</i>", "<sup>n</sup>"
    runs = [
        ({name: text, "__proto__": n % 2}, [{metric: 9.0 + n}, {metric: 1.0 + n}], {"tail": text})
        for n, text in enumerate(HOSTILE)
    ]
    runs.append(({name: "\x1b[2J\u202e", "__proto__": 0}, [], {"state": "failed"}))
    invent("s", runs, metric={"name": metric, "goal": "minimize"})
    page = show(project.local().sweep().report())

    def drawn(chart):
        assert not page.locator(f"{chart} svg a, {chart} tspan[style*=italic]").count()
        return page.locator(f"{chart} svg text").all_text_contents()

    assert column(page, name) == [*HOSTILE, r"\x1b[2J\u202e"]
    assert metric in drawn("#curves")
    for n, text in enumerate(HOSTILE):
        assert hover(page, "#curves", 2, 1 + n)[::3] == [f"{metric} {1 + n}", f"{name}={text}"]
    assert any(text.startswith(f"#4 {name}={HOSTILE[3]}") for text in drawn("#curves"))
    for view in ("Heat map", "Parallel coordinates", "One parameter"):
        page.select_option("#view", view)
        expect(page.locator("#parameters svg text", has_text=HOSTILE[4]).first).to_be_visible()
        assert {metric, name, HOSTILE[4]} <= set(drawn("#parameters"))
        assert any(text.startswith("<b>b</b><br>") for text in drawn("#parameters"))
    assert f"{name}={HOSTILE[0]}" in hover(page, "#timeline", 10, 0)
    for n, text in enumerate(HOSTILE):
        page.locator("#ranking .link").nth(n).click()
        assert page.inner_text("#trial-log") == text
        page.keyboard.press("Escape")
    assert page.evaluate("[window.hacked, document.images.length]") == [None, 0]


def test_ten_thousand_trials_leave_the_page_small_enough_to_use(project, show):
    invent("s", random_search(10_000, 3), nodes=200, slots=2)
    page = show(project.local().sweep().report())
    assert page.locator("#ranking tr, #parameters path, #curves path").count() < 2000
    sort_by(page, "#")
    sort_by(page, "#")
    page.click("#ranking >> text=Next")
    assert column(page, "#")[0] == "9985"
    expect(page.locator("#timeline-note")).to_contain_text("200 nodes: 271 cut short by a spot")


def test_repeats_are_ranked_by_their_mean_and_a_bare_sweep_has_a_page_too(project, show):
    losses = {("lucky", 0): 0, ("lucky", 1): 8, ("steady", 0): 2, ("steady", 1): 3}
    runs = [({"way": way, "seed": seed}, [{"loss": x}]) for (way, seed), x in losses.items()]
    invent("repeats", runs, repeat_over="seed")
    invent("bare", [({}, [], {"state": "queued"})], metric=None, command="true", parameters={})
    cluster = project.local()
    page = show(cluster.sweep("repeats").report("r.html"))
    assert column(page, "way", "#groups") == ["steady", "lucky"]
    assert column(page, "mean loss", "#groups") == ["2.5", "4"]
    expect(page.locator("#summary")).to_contain_text("2.5 ± 0.71way=steady")
    page.select_option("#view", "Heat map")  # with the seed as an axis, a cell is one run
    assert page.evaluate("byId('parameters').data[0].z") == [[0, 2], [8, 3]]
    page = show(cluster.sweep("bare").report())
    assert column(page, "state") == ["queued"]
    expect(page.locator("#timeline-note")).to_have_text("No trial has started.")
    with pytest.raises(InputError, match="a file of another kind"):
        cluster.sweep().report("fabfile.py")


def test_the_command_of_an_attempt_that_resumed_names_its_checkpoint_and_its_env(project):
    keys = {"resume_args": "--resume {{checkpoint}}", "env": {"MODE": "a b"}}
    invent("s", [({"lr": 1}, [])], **keys)
    sweep = project.local().sweep()
    with sweep._context.store() as store:
        (attempt,), (result,) = store.attempts(sweep.name), sweep.results()
    attempt.folder, attempt.pulse = "~/my runs", Pulse(checkpoint="checkpoints/3.pt", stamp="x")
    assert command_of(sweep._record(), result, attempt).splitlines() == [
        "export MODE='a b'",
        "export CLUSTERTOOL_CHECKPOINT=~/'my runs/checkpoints/3.pt'",
        'python train.py --lr=1 --resume "${CLUSTERTOOL_CHECKPOINT}"',
    ]


def test_the_pngs_legend_fits_although_drawn_values_have_many_digits(project):
    invent("s", random_search(25, 3))
    sweep = project.local().sweep()
    figure = curves_figure("s", sweep.curves(), sweep._record().plan)
    figure.draw_without_rendering()
    (legend,) = figure.legends
    assert all(figure.bbox.contains(*corner) for corner in legend.get_window_extent().corners())
    assert all("optimizer=" in text.get_text() for text in legend.texts)


@given(st.lists(st.floats(width=32), max_size=200), st.integers(4, 40))
def test_a_thinned_curve_keeps_its_ends_and_its_extremes(values, most):
    kept = [values[place] for place in thinned(values, most)]
    assert len(kept) <= most
    assert repr(kept[:1] + kept[-1:]) == repr(values[:1] + values[-1:])
    assert all(map(math.isfinite, kept)) == all(map(math.isfinite, values))
    if values and all(map(math.isfinite, values)):
        assert (min(kept), max(kept)) == (min(values), max(values))


@pytest.mark.parametrize(
    ("kind", "outcome", "end"),
    [
        ("running", "", None),
        ("failed", "exit 1 after 2s (try 1 of 1)", AttemptEnd(1)),
        ("failed", "it stalled", AttemptEnd(stopped=True, cause=StopReason.STALLED)),
        ("pruned", "stopped early", AttemptEnd(stopped=True, cause=StopReason.PRUNED)),
        ("stopped", "its time slice ended", AttemptEnd(stopped=True, cause=StopReason.SLICED)),
        ("stopped", "stopped by kill-python", AttemptEnd(stopped=True)),
        (
            "reclaimed",
            "its node got a spot notice",
            AttemptEnd(stopped=True, cause=StopReason.NOTICED),
        ),
        ("lost", "w's machine is gone", AttemptEnd(lost="w's machine is gone")),
    ],
)
def test_the_timeline_tells_what_ended_an_attempt(kind, outcome, end):
    place = {"places": (Place("w", (0,), None),), "folder": "", "code": CODE, "started": 0}
    assert (
        end_kind(Attempt(sweep="s", trial="t", number=1, outcome=outcome, end=end, **place)) == kind
    )


def test_a_commit_is_dirty_only_where_the_shipped_code_differs_from_it(project):
    def commit(*untracked_code):
        files = [path.name for path in workdir.iterdir()]
        code = {name: "" for name in ("train é.py", *untracked_code) if name in files}
        return commit_of(str(workdir), Snapshot([Entry(f, "file", "", 0) for f in files], code))

    workdir = project.write("inner/train é.py", "1").parent
    project.write("inner/notes.ipynb", "1")
    git("init", "-q")
    assert commit() == ""
    git("add", ".")
    git("commit", "-qm", "first")
    head = git("rev-parse", "HEAD")
    for name in ("inner/notes.ipynb", "inner/sweep.yaml", "outside.py", "fabfile.py"):
        project.write(name, "2")
    assert commit() == head
    project.write("inner/new.py", "1")
    assert commit("new.py") == f"{head}-dirty"
    project.write("inner/train é.py", "2")
    assert commit() == f"{head}-dirty"
    (workdir / "train é.py").unlink()
    assert commit() == f"{head}-dirty"
