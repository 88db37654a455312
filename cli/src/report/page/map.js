// The address map: each block as a rectangle, across its life and up its addresses.

/** A block with a side of fewer pixels than this is picked in preference to its neighbours. */
const THIN = 4;

const addressMap = {
  y: new Extent(),
  zoomsY: true,
  headroom: () => 0,
  picture: document.createElement("canvas"),

  show() {
    const { born, size, label, recorded, heap } = trace.map;
    this.colours = Uint8Array.from(size, (each, block) => {
      const { colourKey } = trace.labels[label[block]];
      return !colourKey && trace.hasHistory && born[block] < trace.start ? GREY : colourIndex(colourKey, each);
    });
    // Small blocks are drawn last, so that none is hidden.
    this.order = Uint32Array.from(size.keys()).sort((a, b) => size[b] - size[a]);
    byId("map-section").hidden = !recorded && !heap;
    if (!recorded && !heap) return;
    choice("layouts", [
      recorded && ["As recorded", () => this.lay(recorded)],
      heap && ["In stowmem's heap", () => this.lay(heap)],
    ]);
    byId("map-note").textContent = [
      !recorded && "The file has no addresses, so this is only where stowmem's heap would put each block.",
      this.colours.includes(GREY) && "Grey blocks are from before the recording.",
      "Wide gaps that no block uses are cut out.",
      size.length < trace.blocks && `It shows the ${count(size.length)} of ${count(trace.blocks)} blocks that cover the most.`,
    ].filter(Boolean).join(" ");
  },

  lay(layout) {
    Object.assign(this, { layout, drawnView: null, placedIn: null });
    this.y.cover(0, layout.top, 64);
    this.select(-1);
  },

  /** Finds where each block begins and ends across, in the unit that the charts have now. */
  fit() {
    if (this.placedIn === trace.positions) return;
    const { born, lifetime } = trace.map;
    this.lefts = born.map((at) => trace.position(at + 1));
    this.rights = born.map((at, block) => trace.position(at + lifetime[block] + 1));
    this.placedIn = trace.positions;
  },

  /** Calls `visit(block, left, right, top, bottom)`, in whole pixels, for each block in view. */
  eachBox(width, height, visit) {
    const [{ x, map: { size } }, { y, lefts, rights, layout: { y: bottoms } }] = [trace, this];
    for (const block of this.order) {
      const left = x.share(lefts[block]), right = x.share(rights[block]);
      const low = y.share(bottoms[block]), high = y.share(bottoms[block] + size[block]);
      if (bottoms[block] === null || right < 0 || left >= 1 || high <= 0 || low >= 1) continue;
      const x0 = Math.floor(Math.max(left, 0) * width);
      const y0 = Math.min(Math.floor((1 - Math.min(high, 1)) * height), height - 1);
      visit(block, x0, Math.max(Math.floor(Math.min(right, 1) * width), x0 + 1), y0, Math.max(Math.floor((1 - Math.max(low, 0)) * height), y0 + 1));
    }
  },

  /** Fills pixels directly, which is many times faster than a rectangle for each block. */
  rasterise(width, height) {
    const image = new ImageData(width, height);
    const pixels = new Uint32Array(image.data.buffer);
    const shades = (scale) => new Uint32Array(Uint8Array.from(PALETTE.flatMap((hex) =>
      [...[1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16) * scale), 255])).buffer);
    const [fills, edges, { colours }] = [shades(1), shades(0.72), this];
    this.eachBox(width, height, (block, x0, x1, y0, y1) => {
      const outlined = x1 - x0 > 3 && y1 - y0 > 3;
      for (let row = y0; row < y1; row++) {
        const shade = outlined && row === y0 ? edges : fills;
        pixels.fill(shade[colours[block]], row * width + x0, row * width + x1);
        if (outlined) pixels[row * width + x0] = edges[colours[block]];
      }
    });
    Object.assign(this.picture, { width, height }).getContext("2d").putImageData(image, 0, 0);
  },

  paint(pen, plot) {
    const [width, height] = [plot.width, plot.height].map((side) => Math.ceil(side * devicePixelRatio));
    const view = [width, height, trace.inTime, trace.x.from, trace.x.span, this.y.from, this.y.span].join();
    if (view !== this.drawnView) this.rasterise(width, height);
    this.drawnView = view;
    pen.drawImage(this.picture, plot.left, plot.top, plot.width, plot.height);
    paintIncidents(pen, plot, INCIDENTS.slice(-1));
    if (trace.hasHistory) paintNow(pen, plot);
    Object.assign(pen, { strokeStyle: themed("ink"), lineWidth: 2 });
    if (this.selected < 0) return;
    this.eachBox(plot.width, plot.height, (block, x0, x1, y0, y1) => {
      if (block === this.selected) pen.strokeRect(plot.left + x0 - 2, plot.top + y0 - 2, x1 - x0 + 4, y1 - y0 + 4);
    });
  },

  /** The nearest block within a few pixels, a thin one before any other; -1 if there is none. */
  blockAt(x, y, plot) {
    const [across, down] = [plot.pixelX(x) - plot.left, plot.pixelY(y) - plot.top];
    let [best, bestScore] = [-1, 2 * THIN];
    this.eachBox(plot.width, plot.height, (block, x0, x1, y0, y1) => {
      const distance = Math.max(x0 - across, across - x1, y0 - down, down - y1, 0);
      const score = distance - (Math.min(x1 - x0, y1 - y0) < THIN ? THIN - 1 : 0);
      if (score <= bestScore) [best, bestScore] = [block, score];
    });
    return best;
  },

  facts(block) {
    const { born, lifetime, size, label } = trace.map;
    const bottom = this.layout.y[block];
    const [start, address] = this.layout.spans.findLast(([height]) => height <= bottom);
    const died = born[block] + lifetime[block];
    const birth = born[block] < trace.start ? "before the recording" : `operation ${count(born[block] + 1)}`;
    const { name, via } = trace.labels[label[block]];
    return [
      via ? `${name} → ${via}` : name,
      `${bytes(size[block])} at 0x${(BigInt(address) + BigInt(bottom - start)).toString(16)}`,
      `From ${birth}${died === trace.end ? ", never freed" : ` to operation ${count(died + 1)}`}`,
    ];
  },

  describe(x, y, plot) {
    const block = this.blockAt(x, y, plot);
    return block >= 0 && this.facts(block);
  },

  click(x, y, plot) {
    this.select(this.blockAt(x, y, plot));
    goTo(lastUpTo(trace.positions, x));
  },

  focus() {
    const { selected, layout } = this;
    return [trace.positions[trace.now], selected < 0 ? undefined : layout.y[selected] + trace.map.size[selected] / 2];
  },

  /** Up and down go through the blocks that are live now, by address. */
  press(event) {
    const move = { ArrowUp: 1, ArrowDown: -1 }[event.key];
    if (!move) return stepByKey(event);
    const [{ born, lifetime }, { y }, at] = [trace.map, this.layout, trace.moments[trace.now]];
    const live = this.order.filter((block) => y[block] !== null && born[block] < at && at <= born[block] + lifetime[block]);
    live.sort((a, b) => y[a] - y[b]);
    this.select(live[clamp(live.indexOf(this.selected) + move, 0, live.length - 1)] ?? -1);
    const [, height] = this.focus();
    if (height < this.y.from || height > this.y.at(1)) this.y.centre(height);
    return true;
  },

  select(block) {
    this.selected = block;
    redraw();
    if (block < 0) return byId("block").replaceChildren();
    const [name, ...facts] = this.facts(block);
    const { stack } = trace.labels[trace.map.label[block]];
    const closeIn = () => {
      trace.x.centre((this.lefts[block] + this.rights[block]) / 2, 3 * (this.rights[block] - this.lefts[block]));
      this.y.centre(this.focus()[1], 8 * trace.map.size[block]);
      redraw();
    };
    byId("block").replaceChildren(element("div", {},
      element("strong", {}, name || "A block with no name"),
      element("p", {}, `${facts.join(". ")}. `, element("button", { onclick: closeIn }, "Zoom to it")),
      stack.length && element("details", {}, element("summary", {}, "Its stack, innermost first"), frameList(stack))));
  },
};
