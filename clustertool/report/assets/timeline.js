// A row for each node, a lane in it for each slot, and a bar for each attempt.

const KINDS = new Map([
  ["succeeded", "#0072B2"], ["running", "#56B4E9"], ["pruned", "#009E73"], ["failed", "#D55E00"],
  ["reclaimed", "#E69F00"], ["lost", "#CC79A7"], ["stopped", "#8a939e"],
]);
const MARKS = [["reclaimed", "spot reclaim", "x"], ["lost", "node or runner lost", "triangle-down"]];
const MAX_OUTLINED = 300; // bars a lane; more would be all outline
const HOVER_POINTS = 80; // across the whole width

async function drawTimeline(data) {
  const runs = data.trials.flatMap((trial) => trial.attempts.map((attempt) => ({ trial, ...attempt })));
  const [start] = extent(runs.map((run) => run.started));
  const span = extent(runs.map((run) => run.started + run.seconds))[1] - start || 1;
  const [unit, unitSeconds] = span > 3 * 3600 ? ["hours", 3600] : span > 300 ? ["minutes", 60] : ["seconds", 1];
  const at = (seconds) => (seconds - start) / unitSeconds;
  const slots = new Map();
  const parts = runs.flatMap((run) => run.places.map((place) => ({ ...run, ...place })));
  for (const run of parts) slots.set(run.node, new Set([...(slots.get(run.node) ?? []), ...run.slots]));
  const nodes = [...slots.keys()].sort(NATURAL.compare);
  const rows = new Map(nodes.map((node, row) => [node, { row, lanes: [...slots.get(node)].sort((a, b) => a - b) }]));
  const laneCounts = [...slots.values()].map((set) => set.size);
  const isOutlined = runs.length <= MAX_OUTLINED * laneCounts.reduce((sum, count) => sum + count, 0);

  const bars = new Map([...KINDS].map(([name, fillcolor]) => [name, {
    type: "scatter", mode: "lines", fill: "toself", x: [], y: [], name, fillcolor, hoverinfo: "skip",
    line: { color: "white", width: isOutlined && nodes.length < 50 ? 1 : 0 },
  }]));
  const pointTrace = () => ({ type: "scatter", x: [], y: [], hovertext: [], customdata: [], hoverinfo: "text" });
  // plotly has one hover text for a whole fill, so unseen points along each bar carry them.
  const hovers = { ...pointTrace(), mode: "lines", line: { width: 0, color: "#596473" }, showlegend: false };
  const marks = new Map(MARKS.map(([kind, name, symbol]) =>
    [kind, { ...pointTrace(), name, mode: "markers", marker: { symbol, size: 10, color: "black", line: { color: "white", width: 1 } } }]));

  for (const run of parts) {
    const { row, lanes } = rows.get(run.node);
    const [left, right] = [at(run.started), at(run.started + Math.max(run.seconds, isOutlined * span / 400))];
    const hover = `<b>${label(run.node)}: attempt ${run.number}, ${duration(run.seconds)}</b>` +
      `<br>${label(run.outcome, 80)}<br>${hoverOf(data, run.trial)}`;
    const point = (trace, x, y) => {
      trace.x.push(x);
      trace.y.push(y);
      trace.hovertext.push(hover);
      trace.customdata.push(run.trial.index);
    };
    const height = 0.84 / lanes.length;
    const tops = run.slots.map((slot) => row - 0.42 + lanes.indexOf(slot) * height);
    for (const top of tops) {
      bars.get(run.kind).x.push(left, right, right, left, left, null);
      bars.get(run.kind).y.push(top, top, top + height, top + height, top, null);
    }
    const count = runs.length > 2000 ? 1 : Math.ceil((HOVER_POINTS * run.seconds) / span) || 1;
    for (let n = 0.5; n < count; n++) point(hovers, left + ((right - left) * n) / count, tops[0] + height / 2);
    if (marks.has(run.kind)) point(marks.get(run.kind), right, tops[0] + height / 2);
  }

  const rowPixels = Math.max(16, Math.min(Math.max(34, 10 * extent(laneCounts)[1]), 700 / nodes.length));
  const began = runs.length ? new Date(start * 1000).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" }) : "";
  const traces = [...bars.values(), hovers, ...marks.values()].filter((trace) => trace.x.length);
  await draw("timeline", data, traces, {
    height: 120 + rowPixels * nodes.length,
    xaxis: axis(`${unit} since ${began}`, { rangemode: "tozero", side: nodes.length > 30 ? "top" : "bottom" }),
    yaxis: axis("node", { ...ticksOf(nodes.map((node, row) => [row, node])), range: [nodes.length - 0.5, -0.5],
      showgrid: false, fixedrange: true }),
    showlegend: true,
    legend: { traceorder: "normal" },
  });
  const total = (kind) => runs.filter((run) => run.kind === kind).length;
  byId("timeline-note").textContent = runs.length
    ? `${counted(runs.length, "attempt")} on ${counted(nodes.length, "node")}: ${total("reclaimed")} cut short by ` +
      `a spot reclaim, ${total("lost")} lost otherwise. Click a bar for its trial, and drag to zoom.`
    : "No trial has started.";
}
