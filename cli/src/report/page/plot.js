// A canvas with axes that zooms and pans. Across are operations or time; up are bytes.

/** The part of an axis that is in view. */
class Extent {
  /** Sets the whole axis, and the least of it that may fill the view. */
  cover(least, most, narrowest) {
    Object.assign(this, { least, most: Math.max(most, least + 1), narrowest });
    this.reset();
  }

  reset() { this.set(this.least, Infinity); }

  set(from, span) {
    this.span = Math.min(Math.max(span, this.narrowest, this.most / 2 ** 48), this.most - this.least);
    this.from = clamp(from, this.least, this.most - this.span);
  }

  centre(value, span = this.span) {
    this.set(value, span);
    this.set(value - this.span / 2, span);
  }

  at(share) { return this.from + share * this.span; }
  share(value) { return (value - this.from) / this.span; }
  pan(share) { this.set(this.at(share), this.span); }
  select(a, b) { this.set(this.at(Math.min(a, b)), this.span * Math.abs(a - b)); }

  /** What is at `share` stays there, even when the zoom meets its limit. */
  zoom(factor, share) {
    const fixed = this.at(share);
    this.set(this.from, this.span * factor);
    this.set(fixed - share * this.span, this.span);
  }

  ticks(step) {
    const first = Math.ceil(this.from / step);
    const length = Math.floor(this.at(1) / step) - first + 1;
    return Array.from({ length }, (_, index) => (first + index) * step);
  }
}

const plots = [];
let redrawPending = false;

function redraw() {
  if (redrawPending) return;
  redrawPending = true;
  requestAnimationFrame(() => {
    redrawPending = false;
    for (const plot of plots) if (plot.canvas.clientWidth) plot.draw();
  });
}

class Plot {
  /**
   * `chart` has the extent `y`, `zoomsY`, `headroom()`, `focus()`, `paint(pen, plot)` and
   * `press(event)`. Its `describe` and `click` take `(x, y, plot)`.
   */
  constructor(canvas, chart) {
    Object.assign(this, { canvas, chart, drag: null });
    canvas.onpointerdown = (event) => {
      if (event.button !== 0) return;
      canvas.setPointerCapture(event.pointerId);
      this.drag = { start: this.shares(event), end: this.shares(event), pans: event.shiftKey };
    };
    canvas.onpointermove = (event) => this.move(event);
    canvas.onpointerup = () => this.endDrag();
    canvas.onpointercancel = () => { this.drag = null; redraw(); };
    canvas.onpointerleave = () => showTip();
    canvas.ondblclick = () => this.reset();
    canvas.onkeydown = (event) => this.press(event);
    canvas.addEventListener("wheel", (event) => {
      if (!event.ctrlKey && !event.metaKey) return this.scrollSideways(event);
      event.preventDefault();
      this.zoom(2 ** clamp(event.deltaY / 100, -0.3, 0.3), this.shares(event));
    }, { passive: false });
    plots.push(this);
    new ResizeObserver(redraw).observe(canvas);
  }

  get axes() { return this.chart.zoomsY ? [trace.x, this.chart.y] : [trace.x]; }
  pixelX(value) { return this.left + trace.x.share(value) * this.width; }
  pixelY(value) { return this.top + (1 - this.chart.y.share(value)) * this.height; }

  /** Where the pointer is, from 0 to 1 along each axis. */
  shares(event) {
    const shares = [(event.offsetX - this.left) / this.width, 1 - (event.offsetY - this.top) / this.height];
    return shares.map((share) => clamp(share, 0, 1));
  }

  /** With no point given, it closes in on what is chosen. */
  zoom(factor, about) {
    this.axes.forEach((axis, index) => {
      if (about) axis.zoom(factor, about[index]);
      else axis.centre(this.chart.focus()[index] ?? axis.at(0.5), axis.span * factor);
    });
    redraw();
  }

  pan(shares) {
    this.axes.forEach((axis, index) => axis.pan(shares[index]));
    redraw();
  }

  reset() {
    for (const plot of plots) plot.axes.forEach((axis) => axis.reset());
    redraw();
  }

  scrollSideways(event) {
    if (Math.abs(event.deltaX) <= Math.abs(event.deltaY)) return;
    event.preventDefault();
    this.pan([event.deltaX / this.width, 0]);
  }

  press(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (factor) this.zoom(factor);
    else if (event.key === "0") this.reset();
    else if (!this.chart.press(event)) return;
    event.preventDefault();
  }

  move(event) {
    const [x, y] = this.shares(event);
    const { chart, drag } = this;
    showTip(event, !drag && chart.describe(trace.x.at(x), chart.y.at(y), this));
    if (!drag) return;
    if (drag.pans) this.pan([drag.end[0] - x, drag.end[1] - y]);
    drag.end = [x, y];
    redraw();
  }

  endDrag() {
    const { drag } = this;
    this.drag = null;
    if (!drag || drag.pans) return;
    const isLong = (index) => Math.abs(drag.start[index] - drag.end[index]) * [this.width, this.height][index] > 5;
    if (![0, 1].some(isLong)) this.chart.click(trace.x.at(drag.end[0]), this.chart.y.at(drag.end[1]), this);
    this.axes.forEach((axis, index) => isLong(index) && axis.select(drag.start[index], drag.end[index]));
    redraw();
  }

  draw() {
    const { canvas, chart, drag } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    [this.left, this.top] = [canvas.clientWidth < 500 ? 58 : 76, 10 + chart.headroom()];
    this.width = Math.max(canvas.clientWidth - this.left - 6, 1);
    this.height = canvas.clientHeight - this.top - 36;
    chart.fit?.();
    const pen = canvas.getContext("2d");
    pen.scale(devicePixelRatio, devicePixelRatio);
    this.drawAxes(pen);
    pen.beginPath();
    pen.rect(this.left - 5, 0, this.width + 10, this.top + this.height);
    pen.clip();
    chart.paint(pen, this);
    if (drag && !drag.pans) {
      const [x0, x1] = [drag.start[0], drag.end[0]].map((share) => this.left + share * this.width);
      const ends = chart.zoomsY ? [drag.start[1], drag.end[1]] : [0, 1];
      const [y0, y1] = ends.map((share) => this.top + (1 - share) * this.height);
      Object.assign(pen, { fillStyle: themed("ink"), globalAlpha: 0.2 });
      pen.fillRect(x0, y0, x1 - x0, y1 - y0);
    }
  }

  drawAxes(pen) {
    const [x, y] = [trace.x, this.chart.y];
    const [rule, grey] = [themed("rule"), themed("dim")];
    Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
    const stepY = 2 ** Math.ceil(Math.log2(y.span / 7));
    for (const value of y.ticks(stepY)) {
      pen.fillStyle = rule;
      pen.fillRect(this.left, Math.round(this.pixelY(value)), this.width, 1);
      pen.fillStyle = grey;
      pen.fillText(value ? bytes(value, stepY) : "0", this.left - 5, this.pixelY(value));
    }
    if (!trace.hasHistory) return;
    const rough = Math.max(x.span / Math.max(this.width / 90, 1), 1);
    const decade = 10 ** Math.floor(Math.log10(rough));
    const stepX = [1, 2, 5, 10].map((factor) => factor * decade).find((step) => step >= rough);
    for (const value of x.ticks(stepX)) {
      const at = this.pixelX(value);
      pen.textAlign = at > this.left + this.width - 25 ? "right" : "center";
      pen.fillText(trace.inTime ? duration(value, stepX) : count(value), at, this.top + this.height + 12);
    }
    pen.textAlign = "center";
    const title = trace.inTime ? "Time since the recording began" : "Operations, in order (not time)";
    pen.fillText(title, this.left + this.width / 2, this.top + this.height + 28);
  }
}
