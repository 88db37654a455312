// Opens reports in headless Chromium. STOWMEM and CHROMIUM name the two programs;
// pages and screenshots go to OUT.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const fs = require("node:fs");
const path = require("node:path");
const { after, before, test } = require("node:test");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const { STOWMEM, CHROMIUM, OUT } = process.env;
const HEADER = "Thread,Time,Action,Pointer,Size,Stream,Tag,Held,Capacity\n";
const MIB = 2 ** 20;
let browser;

before(async () => { browser = await chromium.launch({ executablePath: CHROMIUM, timeout: 0 }); });
after(() => browser.close());

const row = (action, address, size, tag = "", held = "", capacity = "") =>
  `1,00:00:01.0,${action},0x${address.toString(16)},${size},0,"${tag.replaceAll('"', '""')}",${held},${capacity}\n`;

/** Runs `check` on the report of a log. Any error, dialog or request on the way fails the test. */
async function withReport(name, rows, check, viewport = { width: 1200, height: 1000 }) {
  const [log, file] = [name, "report.html"].map((leaf) => path.join(OUT, leaf));
  fs.writeFileSync(log, HEADER + rows.join(""));
  execFileSync(STOWMEM, ["report", log, "-o", file], { stdio: "pipe" });
  fs.rmSync(log);
  const page = await browser.newPage({ viewport, offline: true });
  const [url, surprises] = [pathToFileURL(file).href, []];
  page.setDefaultTimeout(120_000);
  page.on("pageerror", (error) => surprises.push(error.message));
  page.on("console", (message) => surprises.push(message.text()));
  page.on("dialog", (dialog) => { surprises.push("a dialog"); dialog.dismiss(); });
  page.on("request", (request) => request.url() === url || surprises.push(request.url()));
  await page.goto(url);
  await drawn(page);
  await check(page, fs.statSync(file).size);
  await page.screenshot({ path: path.join(OUT, `${name.replace(/\W/g, "_")}.png`), fullPage: true });
  await page.close();
  assert.deepEqual(surprises, []);
}

const drawn = (page) => page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));

async function picture(page, id) {
  await drawn(page);
  return page.evaluate((id) => document.getElementById(id).toDataURL(), id);
}

/** How many of a canvas's pixels have one of the theme's colours. */
const pixelsOf = (page, id, colour) => page.evaluate(([id, colour]) => {
  const canvas = document.getElementById(id);
  const copy = new OffscreenCanvas(canvas.width, canvas.height).getContext("2d");
  copy.drawImage(canvas, 0, 0);
  const { data } = copy.getImageData(0, 0, canvas.width, canvas.height);
  const hex = getComputedStyle(canvas).getPropertyValue(`--${colour}`);
  const wanted = [1, 3, 5].map((at) => parseInt(hex.slice(at, at + 2), 16));
  return data.filter((_, at) => at % 4 === 0 && wanted.every((value, index) => Math.abs(data[at + index] - value) < 3)).length;
}, [id, colour]);

/** The point at these shares of the map's width and height. */
async function onMap(page, x, y) {
  await page.locator("#map").scrollIntoViewIfNeeded();
  const box = await page.locator("#map").boundingBox();
  return [box.x + x * box.width, box.y + y * box.height];
}

const fragmented = (tag) => [
  row("allocate", 0x10000000, 64 * MIB, tag, 64 * MIB),
  row("allocate", 0x14000000, 16 * MIB, "scratch", 80 * MIB),
  row("allocate", 0x15000000, 8 * MIB, "kv", 88 * MIB),
  row("spill", 0x14000000, 16 * MIB),
  row("free", 0x14000000, 16 * MIB),
  row("allocate failure", 0, 20 * MIB, "logits", 88 * MIB, 100 * MIB),
  row("free", 0x15000000, 8 * MIB),
];

test("the page explains a failure and draws every part", () => withReport("failure.csv", fragmented("weights"), async (page) => {
  assert.match(await page.innerText("#verdicts"), /only fragmented[^]*20\.00 MiB with 72\.00 MiB live[^]*would have fitted/);
  for (const colour of ["live", "held", "recorded", "failure", "spill"]) {
    assert.ok(await pixelsOf(page, "timeline", colour) > 5, colour);
  }
  assert.match(await page.innerText("#groups"), /weights\s+1\s+64\.00 MiB\s+72\.7%\s+scratch/);
  await page.click("text=At the first failure");
  assert.doesNotMatch(await page.innerText("#groups"), /scratch/);
  assert.match(await page.innerText("#allocators"), /heap[^]*buddy[^]*classes[^]*stack[^]*recording program\s+88\.00 MiB/);
  assert.equal(await page.locator("#sizes .column").count(), 4);
  assert.match(await page.innerText("#lifetimes"), /never freed/);
}));

test("the map zooms, names its blocks and resets", () => withReport("zoom.csv", fragmented("weights"), async (page) => {
  const whole = [await picture(page, "map"), await picture(page, "timeline")];
  await page.mouse.move(...await onMap(page, 0.6, 0.7));
  assert.match(await page.innerText("#tip"), /weights\n64\.00 MiB at 0x10000000\n.*never freed/);

  await page.mouse.move(...await onMap(page, 0.5, 0.13));
  await page.mouse.down();
  await page.mouse.move(...await onMap(page, 0.7, 0.22));
  await page.mouse.up();
  await page.mouse.move(...await onMap(page, 0.6, 0.7));
  assert.match(await page.innerText("#tip"), /scratch\n16\.00 MiB at 0x14000000/);
  assert.ok(await picture(page, "map") !== whole[0]);

  await page.click("#zoom-reset");
  assert.ok(await picture(page, "map") === whole[0] && await picture(page, "timeline") === whole[1]);
}));

test("tags and file names stay text, and a phone needs no sideways scrolling", () => {
  const tag = '</script><img src=x onerror="alert(1)"><!-- &amp; {data} \u2028';
  const name = "<img src=x onerror=alert(1)>.csv";
  return withReport(name, fragmented(tag), async (page) => {
    await page.mouse.move(...await onMap(page, 0.6, 0.7));
    assert.equal(await page.textContent("h1"), name);
    assert.equal(await page.textContent("#groups td"), tag);
    assert.ok((await page.textContent("#tip")).startsWith(tag));
    assert.equal(await page.locator("img").count(), 0);
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  }, { width: 390, height: 800 });
});

test("a million events make a page under 10 MB that still zooms", () => {
  const [blocks, live, rows] = [500_000, 64, []];
  const block = (index) => [0x7f0000000000 + index * 2 ** 24, 256 + (index * 7919) % 1_000_003];
  for (let index = 0; index < blocks + live; index++) {
    if (index < blocks) rows.push(row("allocate", ...block(index), `<layer ${index % 50_000}> `.repeat(4)));
    if (index >= live) rows.push(row("free", ...block(index - live)));
  }
  return withReport("million.csv", rows, async (page, bytes) => {
    assert.ok(bytes < 10_000_000, `${bytes} bytes`);
    assert.match(await page.innerText("#subtitle"), /1,000,000 operations/);
    assert.match(await page.innerText("#map-note"), /80,000 of 500,000/);
    const whole = await picture(page, "map");
    await page.click("#zoom-in");
    assert.ok(await picture(page, "map") !== whole);
    const frame = await page.evaluate(() => {
      const start = performance.now();
      plots[1].zoom(2);
      plots.forEach((plot) => plot.draw());
      return performance.now() - start;
    });
    console.log(`a million events: ${bytes} bytes, ${frame.toFixed(0)} ms to redraw`);
  });
});
