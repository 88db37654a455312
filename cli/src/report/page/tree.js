// The blocks that are live at the chosen moment, as a tree of who allocated them.

/** What comes above the frames on a bunch's path, for each way of grouping. */
const GROUPINGS = {
  "Your code": (bunch) => ownerOf(bunch),
  "Call stack": (bunch) => (bunch.label.stack.length ? [] : ownerOf(bunch)),
  Tag: (bunch) => [bunch.label.tag || "no tag", ...(bunch.label.stack.length ? ownerOf(bunch) : [])],
  Stream: (bunch) => [`stream ${bunch.stream}`, ...ownerOf(bunch)],
  Pool: (bunch) => [bunch.pool ? `private pool ${bunch.pool}` : "default pool", ...ownerOf(bunch)],
};

function ownerOf({ label: { name, via }, isEarlier }) {
  return [name || (isEarlier ? "blocks from before the recording" : "unnamed blocks"), via].filter(Boolean);
}

const totalOf = (parts) => parts.reduce((sum, part) =>
  ({ bytes: sum.bytes + part.bytes, blocks: sum.blocks + part.blocks }), { bytes: 0, blocks: 0 });
const largestFirst = (parts) => [...parts].sort((a, b) => b.bytes - a.bytes);

function groupBy(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.get(key)?.push(item)) groups.set(key, [item]);
  }
  return groups;
}

const tree = {
  /** The paths of the branches that are open, which stay so from moment to moment. */
  open: new Set(),

  show() {
    const offered = {
      "Call stack": trace.labels.some((label) => label.stack.length),
      Tag: trace.rows.label.some((label) => trace.labels[label].tag),
      Stream: trace.has_streams,
      Pool: trace.rows.pool.some(Boolean),
    };
    byId("no-streams").hidden = trace.has_streams;
    const title = (name) => (name === "Your code" && !offered["Call stack"] ? "Owner" : name);
    choice("groupings", Object.keys(GROUPINGS).map((name) => (offered[name] ?? true) && [title(name), () => {
      this.grouping = name;
      this.open.clear();
      this.draw();
    }]));
  },

  /** The rows that are live now, in bunches that share a label, a stream and a pool. */
  bunches() {
    const { rows, now, labels, texts } = trace;
    const live = [];
    for (let row = 0; row < rows.from.length && rows.from[row] <= now; row++) {
      if (now < rows.from[row] + rows.length[row]) live.push(row);
    }
    const isEarlier = (row) => rows.from[row] === 0 && trace.hasHistory;
    const groups = groupBy(live, (row) => `${rows.label[row]} ${rows.stream[row]} ${rows.pool[row]} ${isEarlier(row)}`);
    return Array.from(groups.values(), (members) => {
      const [row] = members;
      const parts = members.map((member) => ({ bytes: rows.bytes[member], blocks: rows.blocks[member] }));
      const bunch = { label: labels[rows.label[row]], stream: texts[rows.stream[row]], pool: texts[rows.pool[row]], isEarlier: isEarlier(row) };
      const head = GROUPINGS[this.grouping](bunch);
      return { ...bunch, ...totalOf(parts), parts, headLength: head.length, path: head.concat(bunch.label.stack.toReversed()) };
    });
  },

  draw() {
    const [all, words] = [this.bunches(), byId("search").value.toLowerCase().split(/\s+/).filter(Boolean)];
    const matches = ({ path, label, stream, pool }) => {
      const text = [...path, label.tag, stream, pool].join("\n").toLowerCase();
      return words.every((word) => text.includes(word));
    };
    const [found, whole] = [words.length ? all.filter(matches) : all, totalOf(all)];
    this.live = trace.curves.live[trace.now];
    const [shown, leftOut] = [totalOf(found), this.live - whole.bytes];
    byId("found").textContent = [
      `${bytes(this.live)} live${leftOut > 0 ? "" : ` in ${plural(whole.blocks, "block")}`}.`,
      leftOut > 0 && `The page has no room for the smallest blocks, which come to ${bytes(leftOut)}.`,
      words.length && `The search finds ${bytes(shown.bytes)} in ${plural(shown.blocks, "block")}.`,
    ].filter(Boolean).join(" ");
    byId("tree").replaceChildren();
    this.fill(byId("tree"), found, 0);
  },

  /** Adds the branches at which `bunches` part at `depth`, and the sizes of those that end there. */
  fill(parent, bunches, depth) {
    const groups = groupBy(bunches, (bunch) => bunch.path[depth]);
    const sizes = groupBy((groups.get(undefined) ?? []).flatMap((bunch) => bunch.parts), (part) => bytes(part.bytes / part.blocks));
    groups.delete(undefined);
    const branches = Array.from(groups.values(), (members) => ({ members, ...totalOf(members) }));
    const leaves = Array.from(sizes, ([size, parts]) => ({ size, ...totalOf(parts) }));
    const about = trace.rows.merged ? "about " : "";
    appendSome(parent, largestFirst([...branches, ...leaves]), 12, (item) => (item.members
      ? this.branch(item, depth, groups.size + sizes.size === 1)
      : amountLine("div", dim(`${about}${item.size} each`), item, this.live)));
  },

  /** Frames that all of a branch's blocks share make one line, and are listed inside it. */
  branch(branch, depth, isAlone) {
    const [{ members }, [{ path, headLength }]] = [branch, branch.members];
    let end = depth + 1;
    while (depth >= headLength && end < path.length && members.every((bunch) => bunch.path[end] === path[end])) end++;
    const run = path.slice(depth, end);
    const name = run.length === 1 ? run[0] : [run[0], dim(run.length > 2 ? ` → ${count(run.length - 2)} more → ` : " → "), run.at(-1)];
    const [key, inside] = [JSON.stringify(path.slice(0, end)), element("div", { className: "inside" })];
    const details = element("details", { open: this.open.has(key) || isAlone }, amountLine("summary", name, branch, this.live), inside);
    const fillOnce = () => {
      if (!details.open || inside.hasChildNodes()) return;
      if (run.length > 2) inside.append(element("details", {}, element("summary", { className: "dim" }, `These ${count(run.length)} frames, outermost first`), frameList(run)));
      this.fill(inside, members, end);
    };
    details.ontoggle = () => {
      this.open[details.open && !isAlone ? "add" : "delete"](key);
      fillOnce();
    };
    fillOnce();
    return details;
  },
};

function showMoment() {
  const [at, inside] = [trace.moments[trace.now], trace.annotationsAt(trace.now)];
  const when = trace.when(trace.now) + (inside.length ? `, in ${inside.slice(-4).join(" › ")}` : "");
  byId("when").textContent = `${when}:`;
  Object.assign(byId("operation"), { min: trace.start, max: trace.end, value: at });
  Object.assign(byId("timeline"), {
    ariaValueMin: trace.start, ariaValueMax: trace.end, ariaValueNow: at,
    ariaValueText: `${when}: ${bytes(trace.curves.live[trace.now])} live`,
  });
  tree.draw();
}
