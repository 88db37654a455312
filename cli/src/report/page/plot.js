// A canvas with axes that zooms and pans. Across are operations; up are bytes.

/** The part of an axis that is in view. */
class Extent {
  constructor(limit, least) {
    this.least = least;
    this.reset(limit);
  }

  reset(limit = this.limit) {
    this.limit = Math.max(limit, this.least);
    this.set(0, this.limit);
  }

  set(from, span) {
    this.span = Math.min(Math.max(span, this.least, this.limit / 2 ** 48), this.limit);
    this.from = Math.min(Math.max(from, 0), this.limit - this.span);
  }

  at(share) { return this.from + share * this.span; }
  share(value) { return (value - this.from) / this.span; }
  pan(share) { this.set(this.at(share), this.span); }
  zoom(factor, share) { this.set(this.at(share * (1 - factor)), this.span * factor); }
  select(a, b) { this.set(this.at(Math.min(a, b)), this.span * Math.abs(a - b)); }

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
    for (const plot of plots) plot.draw();
  });
}

class Plot {
  /** `chart` has the extents `x` and `y`, `zoomsY`, `paint(pen, plot)` and `describe(x, y, plot)`. */
  constructor(canvas, chart) {
    Object.assign(this, { canvas, chart, left: 84, top: 10, drag: null });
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
      if (!event.ctrlKey && !event.metaKey) return;
      event.preventDefault();
      this.zoom(2 ** Math.max(-0.5, Math.min(0.5, event.deltaY / 100)), this.shares(event));
    }, { passive: false });
    plots.push(this);
    new ResizeObserver(redraw).observe(canvas);
  }

  get axes() { return this.chart.zoomsY ? [this.chart.x, this.chart.y] : [this.chart.x]; }
  pixelX(value) { return this.left + this.chart.x.share(value) * this.width; }
  pixelY(value) { return this.top + (1 - this.chart.y.share(value)) * this.height; }

  /** Where the pointer is, from 0 to 1 along each axis. */
  shares(event) {
    const shares = [(event.offsetX - this.left) / this.width, 1 - (event.offsetY - this.top) / this.height];
    return shares.map((share) => Math.min(Math.max(share, 0), 1));
  }

  zoom(factor, about = [0.5, 0.5]) {
    this.axes.forEach((axis, index) => axis.zoom(factor, about[index]));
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

  press(event) {
    const pan = { ArrowLeft: [-0.2, 0], ArrowRight: [0.2, 0], ArrowUp: [0, 0.2], ArrowDown: [0, -0.2] }[event.key];
    const factor = { "+": 0.5, "=": 0.5, "-": 2 }[event.key];
    if (event.ctrlKey || event.metaKey || event.altKey || !(pan || factor)) return;
    event.preventDefault();
    if (pan) this.pan(pan);
    else this.zoom(factor);
  }

  move(event) {
    const [x, y] = this.shares(event);
    const { chart, drag } = this;
    showTip(event, !drag && chart.describe(chart.x.at(x), chart.y.at(y), this));
    if (!drag) return;
    if (drag.pans) this.pan([drag.end[0] - x, drag.end[1] - y]);
    drag.end = [x, y];
    redraw();
  }

  endDrag() {
    const { drag } = this;
    this.drag = null;
    if (!drag || drag.pans) return;
    this.axes.forEach((axis, index) => {
      const pixels = Math.abs(drag.start[index] - drag.end[index]) * [this.width, this.height][index];
      if (pixels > 5) axis.select(drag.start[index], drag.end[index]);
    });
    redraw();
  }

  draw() {
    const { canvas, chart, drag } = this;
    canvas.width = canvas.clientWidth * devicePixelRatio;
    canvas.height = canvas.clientHeight * devicePixelRatio;
    this.width = Math.max(canvas.clientWidth - this.left - 8, 1);
    this.height = canvas.clientHeight - this.top - 22;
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
    const { x, y } = this.chart;
    const [rule, dim] = [themed("rule"), themed("dim")];
    Object.assign(pen, { font: "11px system-ui, sans-serif", textAlign: "right", textBaseline: "middle" });
    const stepY = 2 ** Math.ceil(Math.log2(y.span / 7));
    for (const value of y.ticks(stepY)) {
      pen.fillStyle = rule;
      pen.fillRect(this.left, Math.round(this.pixelY(value)), this.width, 1);
      pen.fillStyle = dim;
      pen.fillText(value ? bytes(value, stepY) : "0", this.left - 8, this.pixelY(value));
    }
    const rough = Math.max(x.span / Math.max(this.width / 130, 1), 1);
    const decade = 10 ** Math.floor(Math.log10(rough));
    const stepX = [1, 2, 5, 10].map((factor) => factor * decade).find((step) => step >= rough);
    for (const value of x.ticks(stepX)) {
      const at = this.pixelX(value);
      pen.textAlign = at > this.left + this.width - 50 ? "right" : "center";
      pen.fillText(this.chart.tick(value), at, this.top + this.height + 13);
    }
  }
}
