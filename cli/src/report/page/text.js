// The data, and how figures and elements are made. Strings only ever become text nodes.

const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

function element(tag, properties, ...children) {
  const node = Object.assign(document.createElement(tag), properties);
  node.append(...children);
  return node;
}

function styled(node, style) {
  Object.assign(node.style, style);
  return node;
}

const count = (number) => number.toLocaleString("en-US");
const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
const multiple = (held) => (data.peak_live ? `${(held / data.peak_live).toFixed(3)}×` : "");

/** With `resolution`, it has just enough digits to tell values that far apart. */
function bytes(amount, resolution) {
  const power = Math.min(6, Math.floor(Math.log2(Math.max(amount, 1)) / 10));
  const unit = 1024 ** power;
  const digits = resolution ? Math.max(2, Math.ceil(Math.log10(unit / resolution))) : 2;
  const number = (amount / unit).toFixed(power ? Math.min(digits, 5) : 0);
  const name = ["B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"][power];
  return `${resolution ? Number(number) : number} ${name}`;
}

function duration(micros) {
  if (micros < 1e3) return `${micros} µs`;
  return micros < 1e6 ? `${(micros / 1e3).toFixed(1)} ms` : `${(micros / 1e6).toFixed(2)} s`;
}

const PALETTE = ["#4c7fd6", "#3fae92", "#e9a23f", "#9b72cf", "#e2747e", "#56b4d8",
  "#8fb94f", "#d583b9", "#7484c4", "#c9925e", "#2f8f9d", "#d3c04e"];

/** Blocks are coloured by name or, with none, by size. */
const colourIndex = (name, size) => (name || Math.floor(Math.log2(size) * 2)) % PALETTE.length;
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

/** Buttons of which one is pressed. Each option is a title and what it does. */
function choice(id, options, first = 0) {
  const buttons = options.map(([title, act]) => element("button", {
    onclick({ target }) {
      for (const button of buttons) button.setAttribute("aria-pressed", button === target);
      act();
    },
  }, title));
  byId(id).replaceChildren(...buttons);
  buttons[first].click();
}
