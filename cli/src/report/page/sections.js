// The page's text, tables and histograms.

const FORMATS = {
  rmm_log: "RMM log",
  pytorch_snapshot: "PyTorch snapshot",
  pytorch_profiler_trace: "PyTorch profiler trace",
  pytorch_memory_timeline: "PyTorch memory timeline",
  minimalloc_csv: "minimalloc problem",
};

/** Lists every trace, with `open(index)` behind those that the page has. */
function showRanking(open) {
  const { rows, count: total } = data.ranking;
  const most = highest(rows.map((rank) => rank.peak_needed));
  byId("ranking").hidden = total < 2;
  appendSome(byId("ranks"), [...rows.entries()], 6, ([index, rank]) => {
    const outcome = rank.failures ? element("span", { className: "bad" }, `ran out, needing ${bytes(rank.peak_needed)}`) : "";
    const held = dim(rank.held === null ? "" : `${bytes(rank.held)} held`);
    const line = barLine(index in data.details ? "button" : "div", rank.peak_needed / most, rank.title, outcome, `${bytes(rank.peak_live)} live`, held);
    if (index in data.details) Object.assign(line, { onclick: () => open(index), ariaPressed: index === 0 });
    return line;
  });
  byId("ranking-note").textContent = total > data.details.length
    ? `The worst ${data.details.length} of ${count(total)} can be opened. To see another, make a report of its file.` : "";
}

function showAnswer(answer, failed) {
  const { headline, explanation, requested_by: requestedBy, holders, live, growth, advice } = answer;
  const part = (title, ...children) => element("div", {}, element("h3", {}, title), ...children);
  const most = highest(growth?.owners.map((owner) => owner.bytes_per_step) ?? []);
  byId("answer").className = failed ? "failed" : "";
  byId("answer").replaceChildren(...[
    element("div", {}, element("h2", {}, headline), element("p", {}, explanation)),
    failed && part("Asked for by", element("p", { className: "code" }, requestedBy ?? dim("The file doesn't say.")), element("div", { id: "request" })),
    holders.length && part("What was live then", holders.map((holder) => amountLine("div", holder.owner, holder, live))),
    growth && part("What keeps growing", element("p", {}, growth.explanation),
      growth.owners.map(({ owner, bytes_per_step: each }) => barLine("div", each / most, owner, `+${bytes(each)} each`))),
    advice.length && part("What would help", element("ul", {}, advice.map(({ text }) => element("li", {}, text)))),
  ].filter(Boolean));
}

function showSummary() {
  const { summary, blocks, has_streams: hasStreams, labels, request } = trace;
  byId("subtitle").textContent = [
    FORMATS[summary.format],
    trace.hasHistory && plural(summary.ops, "operation"), plural(blocks, "block"), hasStreams && plural(summary.streams, "stream"),
  ].filter(Boolean).join(" · ");

  const stack = labels[request?.label]?.stack ?? [];
  if (stack.length) byId("request").append(element("details", {}, element("summary", {}, "Its whole stack, innermost first"), frameList(stack)));
  const earlier = summary.failures.slice(0, summary.recorded_ooms - 1);
  if (earlier.length) {
    const title = `${plural(summary.recorded_ooms - 1, "earlier failure")}, marked on the timeline`;
    const items = earlier.map(({ headline, explanation }) => element("li", {}, `${headline} ${explanation}`));
    byId("answer").append(element("details", {}, element("summary", {}, title), element("ul", {}, items)));
  }

  const [heap] = summary.allocators;
  const ofLive = (held) => (summary.peak_live ? `${multiple(held, summary.peak_live)} the live peak` : "");
  const figures = [
    ["Peak live", "live", summary.peak_live, () => trace.when(trace.indexAt(trace.peak_at))],
    ["Peak held as recorded", "recorded", summary.recorded_peak_reserved, ofLive],
    ["Peak held by stowmem", "held", heap.peak_reserved, summary.recorded_ooms ? () => "without what failed" : ofLive],
    ["Smallest device for stowmem", "held", heap.min_capacity, summary.recorded_ooms ? () => "with what failed" : ofLive],
  ].filter((figure) => figure[2] !== null);
  byId("figures").replaceChildren(...figures.map(([title, colour, amount, remark]) => element("div", { className: "figure" },
    swatch(`var(--${colour})`), dim(title), element("strong", {}, bytes(amount)), dim(remark(amount)))));

  byId("reading").hidden = !summary.notes.length;
  byId("notes").replaceChildren(...summary.notes.map((note) => element("li", {}, note)));
}

function showAllocators() {
  const { allocators, capacity, peak_live: live, peak_needed: needed, recorded_peak_reserved: recorded, recorded_ooms: failures } = trace.summary;
  const amount = (held, over) => (held === null ? dim("doesn't complete") : [`${bytes(held)} `, dim(multiple(held, over))]);
  const ifCapped = (cell) => (capacity === null ? [] : [cell]);
  const row = (tag, cells) => element("tr", {}, cells.map((cell) => element(tag, {}, cell)));
  const rows = allocators.map((entry) => [
    entry.allocator, amount(entry.peak_reserved, live), amount(entry.min_capacity, needed),
    count(entry.driver_calls), ...ifCapped(entry.fits ? "yes" : "no"),
  ]);
  if (recorded !== null) rows.push(["as recorded", amount(recorded, live), "", "", ...ifCapped("")]);
  const heading = ["Allocator", "Peak held with no cap", "Smallest device", "Driver calls", ...ifCapped(`Fits in ${bytes(capacity)}`)];
  byId("allocators").replaceChildren(row("th", heading), ...rows.map((cells) => row("td", cells)));
  byId("allocators-note").textContent = failures ? `To fit, a device must also serve what failed, which makes ${bytes(needed)} live.` : "";
}

/** `bins[n]` is the blocks and bytes from 2^n up; `weight` picks which sets the height. */
function showHistogram(id, bins, weight, label, neverFreed) {
  const used = ([blocks]) => blocks > 0;
  const [first, last] = [Math.max(bins.findIndex(used), 0), bins.findLastIndex(used)];
  const tallest = highest([...bins, neverFreed ?? [0, 0]].map((bin) => bin[weight]));
  const column = (bin, title, caption, className) => element("div", {
    className,
    role: "img",
    ariaLabel: `${title}: ${plural(bin[0], "block")}, ${bytes(bin[1])}`,
    onpointermove: (event) => showTip(event, [title, `${plural(bin[0], "block")}, ${bytes(bin[1])}`]),
    onpointerleave: () => showTip(),
  }, styled(element("div"), { height: `${100 * bin[weight] / tallest}%`, minHeight: used(bin) ? "1px" : "0" }), element("span", {}, caption));
  const every = Math.ceil((last - first + 1) / 5);
  const columns = bins.slice(first, last + 1).map((bin, index) => {
    const from = 2 ** (first + index);
    const captioned = index % every === 0 && (every === 1 || first + index < last - 1);
    return column(bin, `${label(from)} to under ${label(2 * from)}`, captioned ? label(from) : "", "column");
  });
  if (neverFreed && used(neverFreed)) columns.push(column(neverFreed, "Never freed", "never freed", "column apart"));
  byId(id).replaceChildren(...columns);
}

function showHistograms() {
  choice("weights", ["By blocks", "By bytes"].map((title, weight) => [title, () => {
    const { sizes, lifetimes, never_freed: neverFreed } = trace.histograms;
    showHistogram("sizes", sizes, weight, (size) => bytes(size, size));
    showHistogram("lifetimes", lifetimes, weight, count, neverFreed);
  }]));
}
