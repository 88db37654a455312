// The timeline and the address map, which share their horizontal axis.

const operations = new Extent(data.ops, Math.min(Math.max(data.ops, 1), 8));
const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);

const curves = [
  { title: "live", colour: "live", points: data.timeline.live, width: 1, filled: true },
  { title: "held as recorded", colour: "recorded", points: data.timeline.recorded, width: 3.5 },
  { title: "held by stowmem", colour: "held", points: data.timeline.held, width: 1.5 },
].filter((curve) => curve.points.length);

const incidents = [
  { title: "failure", colour: "failure", marks: data.timeline.failures, tall: true },
  { title: "spill", colour: "spill", marks: data.timeline.spills },
  { title: "restore", colour: "dim", marks: data.timeline.restores },
].filter((kind) => kind.marks.length);

function paintIncidents(pen, plot, kinds) {
  for (const { colour, marks, tall } of [...kinds].reverse()) {
    pen.fillStyle = themed(colour);
    for (const [at] of marks) {
      const x = plot.pixelX(at);
      const y = tall ? 0 : plot.top + plot.height - (colour === "spill" ? 16 : 8);
      pen.fill(new Path2D(`M${x - 4} ${y}h8l-4 8z`));
      if (tall) pen.fillRect(x - 0.75, 0, 1.5, plot.top + plot.height);
    }
  }
}

const timeline = {
  x: operations,
  y: new Extent(1.06 * highest(curves.map((curve) => highest(curve.points))), 8),
  point: (x) => Math.floor(Math.min(x, data.ops - 1) / data.timeline.step),

  tick(x) {
    const micros = data.timeline.times_us[this.point(x)];
    return micros === undefined ? count(x) : duration(micros);
  },

  paint(pen, plot) {
    const { step } = data.timeline;
    const [first, last] = [this.point(this.x.from), this.point(this.x.at(1))];
    for (const { colour, points, width, filled } of curves) {
      const path = new Path2D();
      const end = Math.min(last, points.length - 1);
      for (let index = first; index <= end; index++) {
        for (const x of [index * step, Math.min((index + 1) * step, data.ops)]) {
          path.lineTo(Math.max(plot.pixelX(x), plot.left), plot.pixelY(points[index]));
        }
      }
      Object.assign(pen, { strokeStyle: themed(colour), fillStyle: themed(colour), lineJoin: "round" });
      pen.lineWidth = width;
      pen.stroke(path);
      if (!filled) continue;
      path.lineTo(plot.left + plot.width, plot.pixelY(0));
      path.lineTo(plot.left, plot.pixelY(0));
      pen.globalAlpha = 0.22;
      pen.fill(path);
      pen.globalAlpha = 1;
    }
    paintIncidents(pen, plot, incidents);
  },

  describe(x, _, plot) {
    const index = this.point(x);
    const micros = data.timeline.times_us[index];
    const near = ([at]) => Math.abs(plot.pixelX(at) - plot.pixelX(x)) < 5;
    const sum = (marks, field) => marks.filter(near).reduce((total, mark) => total + mark[field], 0);
    return [
      `Operation ${count(Math.min(Math.floor(x) + 1, data.ops))}${micros === undefined ? "" : `, at ${duration(micros)}`}`,
      ...curves.map(({ title, points }) => index in points && `${title}: ${bytes(points[index])}`),
      ...incidents.map(({ title, marks }) => marks.some(near) && `${plural(sum(marks, 1), title)}: ${bytes(sum(marks, 2))}`),
    ];
  },
};

const addressMap = {
  x: operations,
  y: new Extent(0, 1024),
  zoomsY: true,
  layout: null,
  colours: Uint8Array.from(data.map.size, (size, index) => colourIndex(data.map.name[index], size)),
  picture: document.createElement("canvas"),
  tick: count,

  show(layout) {
    this.layout = layout;
    this.y.reset(layout.top);
    redraw();
  },

  /** Fills pixels directly, which is many times faster than a rectangle for each block. */
  rasterise(width, height) {
    const { born, lifetime, size } = data.map;
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    const shades = (scale) => new Uint32Array(Uint8Array.from(PALETTE.flatMap((hex) =>
      [...[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16) * scale), 255])).buffer);
    const [fills, edges] = [shades(1), shades(0.72)];
    const { x, y, colours, layout: { y: bottoms } } = this;
    for (let index = 0; index < bottoms.length; index++) {
      const [left, right] = [x.share(born[index]), x.share(born[index] + lifetime[index])];
      const [low, high] = [y.share(bottoms[index]), y.share(bottoms[index] + size[index])];
      if (right <= 0 || left >= 1 || high <= 0 || low >= 1) continue;
      const x0 = Math.floor(Math.max(left, 0) * width);
      const x1 = Math.max(Math.floor(Math.min(right, 1) * width), x0 + 1);
      const y0 = Math.min(Math.floor((1 - Math.min(high, 1)) * height), height - 1);
      const y1 = Math.max(Math.floor((1 - Math.max(low, 0)) * height), y0 + 1);
      const outlined = x1 - x0 > 3 && y1 - y0 > 3;
      for (let row = y0; row < y1; row++) {
        const shade = outlined && row === y0 ? edges : fills;
        pixels.fill(shade[colours[index]], row * width + x0, row * width + x1);
        if (outlined) pixels[row * width + x0] = edges[colours[index]];
      }
    }
    Object.assign(this.picture, { width, height }).getContext("2d").putImageData(image, 0, 0);
  },

  paint(pen, plot) {
    const [width, height] = [plot.width, plot.height].map((side) => Math.ceil(side * devicePixelRatio));
    const view = [width, height, this.x.from, this.x.span, this.y.from, this.y.span, this.layout === data.map.heap].join();
    if (view !== this.drawnView) this.rasterise(width, height);
    this.drawnView = view;
    pen.drawImage(this.picture, plot.left, plot.top, plot.width, plot.height);
    paintIncidents(pen, plot, incidents.filter((kind) => kind.tall));
  },

  describe(x, y, plot) {
    const { born, lifetime, size, name } = data.map;
    const { y: bottoms, spans } = this.layout;
    const within = (slackX, slackY) => bottoms.findLastIndex((bottom, index) =>
      y + slackY >= bottom && y - slackY < bottom + size[index] &&
      x + slackX >= born[index] && x - slackX < born[index] + lifetime[index]);
    let index = within(0, 0);
    if (index < 0) index = within(this.x.span / plot.width, this.y.span / plot.height);
    if (index < 0) return null;
    const [start, address] = spans.findLast(([start]) => start <= bottoms[index]);
    const died = born[index] + lifetime[index];
    return [
      data.names[name[index]],
      `${bytes(size[index])} at 0x${(BigInt(address) + BigInt(bottoms[index] - start)).toString(16)}`,
      `From operation ${count(born[index] + 1)}${died === data.ops ? ", never freed" : ` to ${count(died + 1)}`}`,
    ];
  },
};

function showCharts() {
  const key = ({ title, colour }) => element("span", {}, swatch(`var(--${colour})`), title);
  byId("legend").append(...[...curves, ...incidents].map(key));
  new Plot(byId("timeline"), timeline);
  const plot = new Plot(byId("map"), addressMap);
  choice("layouts", [
    ["As recorded", () => addressMap.show(data.map.recorded)],
    ["In stowmem's heap", () => addressMap.show(data.map.heap)],
  ], data.recorded_peak_reserved === null && !data.recorded_ooms ? 1 : 0);
  byId("zoom-in").onclick = () => plot.zoom(0.5);
  byId("zoom-out").onclick = () => plot.zoom(2);
  byId("zoom-reset").onclick = () => plot.reset();
  const { total, born } = data.map;
  byId("map-note").textContent = "Both charts run in order of operations. Wide gaps that no block uses are cut from the map." +
    (born.length < total ? ` It shows the ${count(born.length)} of ${count(total)} blocks that cover the most.` : "");
  matchMedia("(prefers-color-scheme: dark)").onchange = redraw;
}
