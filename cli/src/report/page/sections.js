// The page's text, tables and histograms.

const dim = (text) => element("span", { className: "dim" }, text);
const row = (tag, cells) => element("tr", {}, ...cells.map((cell) => element(tag, {}, cell)));

function fillTable(id, heading, rows) {
  byId(id).replaceChildren(row("th", heading), ...rows.map((cells) => row("td", cells)));
}

function meter(share, background) {
  return element("div", { className: "meter" }, styled(element("div"), { width: `${100 * share}%`, background }));
}

function showSummary() {
  document.title = `${data.trace} · stowmem report`;
  byId("name").textContent = data.trace;
  byId("subtitle").textContent = [
    data.format === "rmm_log" ? "RMM log" : `PyTorch snapshot, device ${data.device}`,
    plural(data.ops, "operation"), plural(data.map.total, "block"), plural(data.streams, "stream"),
  ].join(" · ");

  for (const { headline, explanation } of data.failures.slice(0, 3)) {
    byId("verdicts").append(element("div", { className: "verdict" }, element("h2", {}, headline), explanation));
  }
  const later = data.failures.slice(3).map(({ headline, explanation }) => element("p", {}, `${headline} ${explanation}`));
  if (later.length) {
    const summary = element("summary", {}, `${plural(data.recorded_ooms - 3, "more failure")}, marked on the timeline`);
    byId("verdicts").append(element("details", { className: "verdict" }, summary, ...later));
  }

  const [heap] = data.allocators;
  const ofLive = (held) => data.peak_live ? `${multiple(held)} the live peak` : "";
  for (const [title, colour, amount, remark] of [
    ["Peak live", "live", data.peak_live, () => `after operation ${count(data.peak_at)}`],
    ["Peak held as recorded", "recorded", data.recorded_peak_reserved, ofLive],
    ["Peak held by stowmem", "held", heap.peak_reserved, ofLive],
    ["Smallest device for stowmem", "held", heap.min_capacity,
      data.recorded_ooms ? () => "without the requests that failed" : ofLive],
  ]) {
    if (amount === null) continue;
    byId("figures").append(element("div", { className: "figure" },
      swatch(`var(--${colour})`), dim(title), element("strong", {}, bytes(amount)), dim(remark(amount))));
  }

  byId("reading").hidden = !data.notes.length;
  byId("notes").append(...data.notes.map((note) => element("li", {}, note)));
}

function showMoment(moment, limit = 10) {
  const shown = moment.groups.slice(0, limit);
  const figures = ({ blocks, bytes: amount }, colour) => [
    count(blocks), bytes(amount), `${(100 * amount / moment.bytes).toFixed(1)}%`, meter(amount / moment.bytes, colour),
  ];
  const rows = shown.map((group) => {
    const colour = PALETTE[colourIndex(group.name, group.largest)];
    const name = data.names[group.name] || dim(`unnamed blocks of ${bytes(group.largest)}`);
    const frames = element("ol", {}, ...group.stack.map((frame) => element("li", {}, data.names[frame])));
    const title = group.stack.length ? element("details", {}, element("summary", {}, name), frames) : name;
    return [title, ...figures(group, colour)];
  });
  const rest = (field) => shown.reduce((left, group) => left - group[field], moment[field]);
  if (rest("blocks")) rows.push([dim("all the rest"), ...figures({ blocks: rest("blocks"), bytes: rest("bytes") }, "var(--dim)")]);
  fillTable("groups", ["Tag or stack frame", "Blocks", "Bytes", "Share", ""], rows);
  byId("moment").textContent =
    `${bytes(moment.bytes)} in ${plural(moment.blocks, "block")}, after operation ${count(moment.at)}.`;
  Object.assign(byId("more-groups"), { hidden: moment.groups.length <= limit, onclick: () => showMoment(moment, Infinity) });
}

function showAllocators() {
  const recorded = data.recorded_peak_reserved;
  const most = highest([recorded, ...data.allocators.map((entry) => entry.peak_reserved)]) || 1;
  const amount = (held) => held === null ? dim("doesn't complete") : element("span", {}, `${bytes(held)} `, dim(multiple(held)));
  const ifCapped = (cell) => (data.capacity === null ? [] : [cell]);
  const rows = data.allocators.map((entry) => [
    `stowmem ${entry.allocator}`, meter(entry.peak_reserved / most, "var(--held)"), amount(entry.peak_reserved),
    amount(entry.min_capacity), count(entry.driver_calls), ...ifCapped(entry.fits ? "yes" : "no"),
  ]);
  if (recorded !== null) {
    rows.push(["the recording program", meter(recorded / most, "var(--recorded)"), amount(recorded), "", "", ...ifCapped("")]);
  }
  fillTable("allocators", ["Allocator", "", "Peak held with no cap", "Smallest device", "Driver calls",
    ...ifCapped(`Fits in ${bytes(data.capacity)}`)], rows);
}

/** `bins[n]` is the blocks and bytes from 2^n up; `weight` picks which sets the height. */
function showHistogram(id, bins, weight, label, neverFreed) {
  const used = ([blocks]) => blocks > 0;
  const [first, last] = [Math.max(bins.findIndex(used), 0), bins.findLastIndex(used)];
  const tallest = highest([...bins, neverFreed ?? [0, 0]].map((bin) => bin[weight]));
  const column = (bin, title, caption, className) => element("div", {
    className,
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

showSummary();
showCharts();
choice("moments", data.moments.map((moment) => [moment.title, () => showMoment(moment)]));
showAllocators();
choice("weights", ["By blocks", "By bytes"].map((title, weight) => [title, () => {
  const { sizes, lifetimes, never_freed: neverFreed } = data.histograms;
  showHistogram("sizes", sizes, weight, (size) => bytes(size, size));
  showHistogram("lifetimes", lifetimes, weight, count, neverFreed);
}]));
