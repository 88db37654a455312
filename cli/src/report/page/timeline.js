// The timeline: live and held bytes, with steps, annotations and incidents marked.

const CURVES = [
  { key: "live", title: "live", colour: "live", width: 1, filled: true },
  { key: "earlier", title: "of that, from before the recording", colour: "dim", width: 0.5, filled: true },
  { key: "recorded", title: "held as recorded", colour: "recorded", width: 3 },
  { key: "held", title: "held by stowmem", colour: "held", width: 1.5 },
];
const INCIDENTS = [
  { key: "restores", title: "restore", colour: "dim", lift: 8 },
  { key: "spills", title: "spill", colour: "spill", lift: 16 },
  { key: "failures", title: "failure", colour: "failure" },
];
const [LANES, LANE_HEIGHT] = [3, 15];

function paintIncidents(pen, plot, kinds) {
  for (const { key, colour, lift } of kinds) {
    pen.fillStyle = themed(colour);
    for (const [at] of trace[key]) {
      const [x, y] = [plot.pixelX(trace.position(at)), lift ? plot.top + plot.height - lift : plot.top - 8];
      pen.fill(new Path2D(`M${x - 4} ${y}h8l-4 8z`));
      if (!lift) pen.fillRect(x - 0.75, plot.top, 1.5, plot.height);
    }
  }
}

function paintNow(pen, plot) {
  const x = plot.pixelX(trace.positions[trace.now]);
  pen.fillStyle = themed("ink");
  for (let y = plot.top; y < plot.top + plot.height; y += 8) pen.fillRect(x - 0.75, y, 1.5, 4);
}

/** Moves through the moments by key; false for any other key. */
function stepByKey({ key, shiftKey }) {
  const inView = lastUpTo(trace.positions, trace.x.at(1)) - lastUpTo(trace.positions, trace.x.from);
  const far = Math.ceil(inView / 20) || 1;
  const step = shiftKey ? far : 1;
  const move = { ArrowLeft: -step, ArrowRight: step, PageUp: -far, PageDown: far, Home: -Infinity, End: Infinity }[key];
  if (move) goTo(trace.now + move);
  return Boolean(move);
}

const timeline = {
  y: new Extent(),
  curves: () => CURVES.filter(({ key }) => trace.curves[key].length),
  headroom() { return LANE_HEIGHT * this.lanes.length; },
  focus: () => [trace.positions[trace.now]],
  press: stepByKey,
  click(x, _, plot) { goTo(this.momentAt(x, plot)); },

  show() {
    // Each annotation takes the first lane that is free by its start.
    this.lanes = [];
    for (const annotation of trace.annotations) {
      const lane = this.lanes.find((taken) => taken.at(-1)[2] <= annotation[1]);
      if (lane) lane.push(annotation);
      else if (this.lanes.length < LANES) this.lanes.push([annotation]);
    }
    byId("timeline").style.height = `${240 + this.headroom()}px`;
    const steps = trace.steps.length ? [{ title: trace.steps_inferred ? "allocations repeat" : "end of a step", colour: "step" }] : [];
    const keys = [...this.curves(), ...INCIDENTS.filter(({ key }) => trace[key].length), ...steps];
    byId("legend").replaceChildren(...keys.map(({ title, colour }) => element("span", {}, swatch(`var(--${colour})`), title)));
    byId("timeline-note").textContent = [
      trace.isThinned && `The trace is long, so the page has ${count(trace.moments.length)} of its moments, with each part's highest and lowest.`,
      trace.annotations.length < trace.annotation_count &&
        `It has the longest ${count(trace.annotations.length)} of ${count(trace.annotation_count)} annotations.`,
    ].filter(Boolean).join(" ");
  },

  /** The first and last moments in view. */
  range: () => [lastUpTo(trace.positions, trace.x.from - 0.5), lastUpTo(trace.positions, trace.x.at(1))],

  fit() {
    const [first, last] = this.range();
    const most = highest(this.curves().map(({ key }) => highest(trace.curves[key].subarray(first, last + 1))));
    // A request that is far too large would flatten all else.
    const { needed = 0, room = 0 } = this.requestInView() ?? {};
    this.y.cover(0, Math.max(1.06 * clamp(Math.max(needed, room), most, 2 * most), 8), 8);
  },

  requestInView() {
    const { request, x } = trace;
    const share = request && x.share(trace.position(request.at));
    return share >= 0 && share <= 1 ? request : null;
  },

  /** The request that failed, on top of what was live, and the room that there was. */
  paintRequest(pen, plot, { at, live, needed, room }) {
    const [x, top] = [plot.pixelX(trace.position(at)), Math.max(plot.pixelY(needed), plot.top)];
    Object.assign(pen, { fillStyle: themed("failure"), textAlign: "left" });
    pen.fillRect(x - 4, top, 8, Math.max(plot.pixelY(live) - top, 2));
    if (room === null || room > this.y.most) return;
    const y = plot.pixelY(room);
    for (let left = plot.left; left < plot.left + plot.width; left += 8) pen.fillRect(left, y - 0.5, 4, 1);
    pen.fillText(`could hold ${bytes(room)}`, plot.left + 4, y - 7);
  },

  /** A curve in steps. Each column of pixels gets its lowest and highest, however many share it. */
  outline(values, plot) {
    const [path, [first, lastInView]] = [new Path2D(), this.range()];
    const last = Math.min(lastInView, values.length - 1);
    const column = (index) => Math.max(Math.round(2 * plot.pixelX(trace.positions[index] ?? trace.x.most)) / 2, plot.left);
    for (let index = first; index <= last;) {
      const x = column(index);
      let [low, high] = [Infinity, 0];
      for (; index <= last && column(index) === x; index++) {
        low = Math.min(low, values[index]);
        high = Math.max(high, values[index]);
      }
      for (const value of [low, high, values[index - 1]]) path.lineTo(x, plot.pixelY(value));
      path.lineTo(Math.min(column(index), plot.left + plot.width), plot.pixelY(values[index - 1]));
    }
    return path;
  },

  paint(pen, plot) {
    for (const { key, colour, width, filled } of this.curves()) {
      const path = this.outline(trace.curves[key], plot);
      Object.assign(pen, { strokeStyle: themed(colour), fillStyle: themed(colour), lineJoin: "round", lineWidth: width });
      pen.stroke(path);
      if (!filled) continue;
      path.lineTo(plot.left + plot.width, plot.pixelY(0));
      path.lineTo(plot.left, plot.pixelY(0));
      pen.globalAlpha = 0.22;
      pen.fill(path);
      pen.globalAlpha = 1;
    }
    this.paintSteps(pen, plot);
    this.paintAnnotations(pen, plot);
    paintIncidents(pen, plot, INCIDENTS);
    if (this.requestInView()) this.paintRequest(pen, plot, trace.request);
    paintNow(pen, plot);
  },

  paintSteps(pen, plot) {
    Object.assign(pen, { fillStyle: themed("step"), textAlign: "right" });
    let before = -Infinity;
    for (const [number, end] of trace.steps) {
      const x = plot.pixelX(trace.position(end));
      if (x - before < 6) continue;
      pen.fillRect(x - 0.5, plot.top, 1, plot.height);
      if (Math.min(x - before, x - plot.left) > 48 && !trace.steps_inferred) pen.fillText(`step ${number}`, x - 4, plot.top + plot.height - 8);
      before = x;
    }
  },

  paintAnnotations(pen, plot) {
    const [band, ink] = [themed("band"), themed("ink")];
    pen.textAlign = "left";
    this.lanes.forEach((lane, depth) => {
      for (const [name, from, to] of lane) {
        const [left, right] = [from + 1, to + 1].map((at) => clamp(plot.pixelX(trace.position(at)), plot.left - 9, plot.left + plot.width + 9));
        const box = [left, depth * LANE_HEIGHT, Math.max(right - left - 1, 1), LANE_HEIGHT - 2];
        pen.fillStyle = band;
        pen.fillRect(...box);
        if (right - left < 30) continue;
        pen.save();
        pen.beginPath();
        pen.rect(...box);
        pen.clip();
        pen.fillStyle = ink;
        pen.fillText(trace.texts[name], Math.max(left, plot.left) + 3, box[1] + 7);
        pen.restore();
      }
    });
  },

  /** The moment under the pointer. Where many share a pixel, a failure or the peak attracts it. */
  momentAt(x, plot) {
    const pixel = trace.x.span / plot.width;
    const [first, last] = this.range();
    const notable = [trace.summary.answer.ops_done, trace.peak_at, ...trace.failures.map(([at]) => at)];
    const near = last - first > plot.width ? notable.find((at) => Math.abs(trace.position(at) - x) < 3 * pixel) : undefined;
    return near === undefined ? lastUpTo(trace.positions, x) : trace.indexAt(near);
  },

  describe(x, _, plot) {
    const index = this.momentAt(x, plot);
    const incident = ({ key, title }) => {
      const near = trace[key].filter(([at]) => Math.abs(plot.pixelX(trace.position(at)) - plot.pixelX(x)) < 5);
      const sum = (field) => near.reduce((total, mark) => total + mark[field], 0);
      return near.length && `near here, ${plural(sum(1), title)}: ${bytes(sum(2))}`;
    };
    const value = ({ key, title }) => index < trace.curves[key].length && `${title}: ${bytes(trace.curves[key][index])}`;
    return [trace.when(index), ...this.curves().map(value), ...INCIDENTS.map(incident), ...trace.annotationsAt(index).slice(-4)];
  },
};
