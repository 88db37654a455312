// The data, and how figures and elements are made. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  for (const child of children.flat()) if (child) node.append(child);
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const multiple = (held, live) => (live ? `${(held / live).toFixed(3)}×` : "");
const highest = (values) => values.reduce((a, b) => Math.max(a, b), 0);
const clamp = (value, least, most) => Math.min(Math.max(value, least), most);
const dim = (text) => element("span", { className: "dim" }, text);

/** The index of the last of some sorted values that is at most `value`, or else 0. */
function lastUpTo(values, value) {
  let [low, high] = [0, values.length];
  while (high - low > 1) {
    const middle = (low + high) >> 1;
    if (values[middle] <= value) low = middle;
    else high = middle;
  }
  return low;
}

/** With `resolution`, it has just enough digits to tell values that far apart. */
function bytes(amount, resolution) {
  const power = Math.min(6, Math.floor(Math.log2(Math.max(amount, 1)) / 10));
  const unit = 1024 ** power;
  const digits = resolution ? Math.max(2, Math.ceil(Math.log10(unit / resolution))) : 2;
  const number = (amount / unit).toFixed(power ? Math.min(digits, 5) : 0);
  const name = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
  return `${resolution ? Number(number) : number} ${name}`;
}

function duration(micros, resolution) {
  const [unit, name] = micros < 1e3 ? [1, "µs"] : micros < 1e6 ? [1e3, "ms"] : [1e6, "s"];
  const digits = resolution ? clamp(Math.ceil(Math.log10(unit / resolution)), 0, 6) : 3;
  return `${Number((micros / unit).toFixed(digits))} ${name}`;
}

const PALETTE = ["#4c7fd6", "#3fae92", "#e9a23f", "#9b72cf", "#e2747e", "#56b4d8",
  "#8fb94f", "#d583b9", "#7484c4", "#c9925e", "#2f8f9d", "#d3c04e", "#a9b0bd"];
const GREY = PALETTE.length - 1;

/** Blocks are coloured by owner or, with none, by size. */
const colourIndex = (key, size) => (key || Math.floor(Math.log2(size) * 2)) % GREY;
const themed = (name) => getComputedStyle(document.body).getPropertyValue(`--${name}`);
const swatch = (background) => styled(element("span", { className: "swatch" }), { background });

function showTip(event, lines) {
  const tip = byId("tip");
  tip.hidden = !lines;
  if (!lines) return;
  tip.textContent = lines.filter(Boolean).join("\n");
  styled(tip, { left: "0", top: "0" });
  const beside = (at, size, room) => `${Math.max(0, at + size + 30 > room ? at - size - 14 : at + 14)}px`;
  styled(tip, {
    left: beside(event.clientX, tip.offsetWidth, innerWidth),
    top: beside(event.clientY, tip.offsetHeight, innerHeight),
  });
}

/** Buttons of which one is pressed. Each option is a title and what it does, or is false. */
function choice(id, options, first = 0) {
  const buttons = options.filter(Boolean).map(([title, act]) => element("button", {
    onclick({ target }) {
      for (const button of buttons) button.setAttribute("aria-pressed", button === target);
      act();
    },
  }, title));
  byId(id).replaceChildren(...buttons);
  byId(id).hidden = buttons.length < 2;
  buttons[Math.min(first, buttons.length - 1)].click();
}

/** A line with a name and some figures, over a bar that is `share` of its width. */
function barLine(tag, share, name, ...figures) {
  const line = element(tag, { className: "line" }, element("span", { className: "name" }, name),
    element("span", { className: "amounts" }, figures.map((figure) => element("span", {}, figure))));
  line.style.setProperty("--share", `${100 * share}%`);
  return line;
}

const amountLine = (tag, name, amount, total) => barLine(tag, amount.bytes / total, name,
  dim(amount.blocks ? plural(amount.blocks, "block") : ""), bytes(amount.bytes), dim(`${(100 * amount.bytes / total).toFixed(1)}%`));

const frameList = (frames) => element("ol", { className: "frames" }, frames.map((frame) => element("li", {}, frame)));

/** Appends the first few `items` to `parent`, and a button that brings the rest. */
function appendSome(parent, items, few, make) {
  const AT_ONCE = 5000;
  const made = items.slice(0, few).map(make);
  parent.append(...made);
  const rest = items.slice(few);
  const more = element("button", {
    className: "more",
    onclick() {
      more.remove();
      const first = appendSome(parent, rest, AT_ONCE, make);
      (first.querySelector("summary") ?? Object.assign(first, { tabIndex: 0 })).focus();
    },
  }, rest.length > AT_ONCE ? `Show ${count(AT_ONCE)} more of ${count(rest.length)}` : `Show all (${count(rest.length)} more)`);
  if (rest.length) parent.append(more);
  return made[0];
}
