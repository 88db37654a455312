// One trace's detail, unpacked, and the place in it that the reader has chosen.

/** The trace that is on show. */
let trace;

async function unpack({ texts, figures }) {
  const letters = atob(figures);
  const zipped = new Uint8Array(letters.length);
  for (let index = 0; index < letters.length; index++) zipped[index] = letters.charCodeAt(index);
  const unzipped = new Blob([zipped]).stream().pipeThrough(new DecompressionStream("gzip"));
  return { texts, ...await new Response(unzipped).json() };
}

function addUp(differences) {
  let sum = 0;
  return Float64Array.from(differences, (difference) => (sum += difference));
}

class Trace {
  constructor(detail) {
    Object.assign(this, detail);
    for (const key in this.curves) this.curves[key] = addUp(this.curves[key]);
    this.rows.from = addUp(this.rows.from);
    this.map.born = addUp(this.map.born);
    const { texts, labels } = this;
    this.labels = labels.map((indices) => {
      const [name, via, tag, ...stack] = indices.map((index) => texts[index]);
      return { name, via, tag, stack, colourKey: indices[0] + indices[1] };
    });
    /** Each moment is a number of operations done. `now` is an index among them. */
    this.moments = this.curves.at;
    [this.start, this.end] = [this.moments[0], this.moments.at(-1)];
    this.now = this.indexAt(this.summary.answer.ops_done);
    this.x = new Extent();
    this.measureIn("operations");
  }

  get hasHistory() { return this.start < this.end; }
  get isThinned() { return this.moments.length <= this.end - this.start; }
  get hasTimes() { return this.curves.micros.at(-1) > 0; }
  indexAt(operations) { return lastUpTo(this.moments, operations); }

  /** Chooses the unit across the charts: "operations" or "time". */
  measureIn(unit) {
    this.inTime = unit === "time";
    this.positions = this.inTime ? this.curves.micros : this.moments;
    const last = this.positions.at(-1);
    this.x.cover(this.positions[0], this.inTime ? last * 1.002 : last + 1, 8);
  }

  /** Where on the charts this many operations are done. */
  position(operations) {
    if (operations > this.end) return this.x.most;
    return this.inTime ? this.positions[this.indexAt(operations)] : Math.max(operations, this.start);
  }

  /** When a moment is, in words. */
  when(index) {
    const at = this.moments[index];
    if (!this.hasHistory) return "When the file was written";
    if (at === this.start) return "When the recording began";
    return `After operation ${count(at)}${this.hasTimes ? `, at ${duration(this.curves.micros[index])}` : ""}`;
  }

  /** The names of the annotations that a moment is in, the outermost first. */
  annotationsAt(index) {
    const at = this.moments[index];
    return this.annotations.filter(([, from, to]) => from < at && at <= to).map(([name]) => this.texts[name]);
  }
}

/** Makes the moment with this index the one on show. */
function goTo(index) {
  trace.now = clamp(index, 0, trace.moments.length - 1);
  const [x, at] = [trace.x, trace.positions[trace.now]];
  if (at < x.from || at >= x.at(1)) x.centre(at);
  showMoment();
  redraw();
}
