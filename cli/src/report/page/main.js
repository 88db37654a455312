// Opens the worst trace, and any other that the reader asks for.

async function openTrace(index) {
  const [{ title, failures }, main] = [data.ranking.rows[index], document.querySelector("main")];
  main.ariaBusy = true;
  document.title = `${title} · stowmem report`;
  byId("name").textContent = title;
  byId("ranks").querySelectorAll("button.line").forEach((line, at) => { line.ariaPressed = at === index; });
  showAnswer(data.answers[index], failures > 0);
  const [shown, detail] = [byId("answer").firstChild, await unpack(data.details[index])];
  // The reader may have asked for another meanwhile.
  if (!shown.isConnected) return;

  trace = new Trace(detail);
  showSummary();
  showAllocators();
  showHistograms();
  timeline.show();
  addressMap.show();
  tree.show();
  showControls();
  showMoment();
  if (!plots.length) makePlots();
  main.ariaBusy = false;
}

function showControls() {
  for (const id of ["timeline-section", "moment-controls", "lifetimes-figure"]) byId(id).hidden = !trace.hasHistory;
  const measure = (unit) => () => { trace.measureIn(unit); redraw(); };
  choice("units", [["Operations", measure("operations")], trace.hasTimes && ["Time", measure("time")]]);
  const failure = trace.summary.recorded_ooms ? [["Failure", trace.summary.answer.ops_done]] : [];
  const jumps = [...failure, ["Peak", trace.peak_at], ["Start", trace.start], ["End", trace.end]];
  byId("jumps").replaceChildren(...jumps.map(([title, at]) => element("button", { onclick: () => goTo(trace.indexAt(at)) }, title)));
}

function makePlots() {
  for (const [id, chart] of [["timeline", timeline], ["map", addressMap]]) {
    const plot = new Plot(byId(id), chart);
    byId(`${id}-zoom`).append(
      element("button", { ariaLabel: "Zoom in", onclick: () => plot.zoom(0.5) }, "+"),
      element("button", { ariaLabel: "Zoom out", onclick: () => plot.zoom(2) }, "−"),
      element("button", { onclick: () => plot.reset() }, "Reset"));
  }
  byId("search").oninput = () => tree.draw();
  byId("operation").onchange = ({ target }) => {
    // The page may lack that very moment, and the field's arrows must still move on.
    const [at, index] = [Number(target.value), trace.indexAt(Number(target.value))];
    goTo(index === trace.now && at > trace.moments[index] ? index + 1 : index);
  };
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
}

showRanking(openTrace);
openTrace(0);
