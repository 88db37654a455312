// Opens reports in headless Chromium. STOWMEM and CHROMIUM name the two programs;
// pages and screenshots go to OUT, where ../pytorch/files.py has left PyTorch's files.

const assert = require("node:assert/strict");
const { execFileSync } = require("node:child_process");
const { randomBytes } = require("node:crypto");
const fs = require("node:fs");
const path = require("node:path");
const { after, before, test } = require("node:test");
const { pathToFileURL } = require("node:url");
const { chromium } = require("playwright-core");

const { STOWMEM, CHROMIUM, OUT } = process.env;
const MIB = 2 ** 20;
const PHONE = { width: 400, height: 800 };
let browser;

before(async () => { browser = await chromium.launch({ executablePath: CHROMIUM, timeout: 0 }); });
after(() => browser.close());

const log = (rows) => `Thread,Time,Action,Pointer,Size,Stream,Tag,Held,Capacity\n${rows.join("")}`;
const row = (action, address, size, tag = "", held = "", capacity = "") =>
  `1,00:00:01.0,${action},0x${address.toString(16)},${size},0,"${tag.replaceAll('"', '""')}",${held},${capacity}\n`;
const sample = (name) => fs.readFileSync(path.join(__dirname, "../../../trace/tests/files", name));

/** Runs `check` on the report of some files. Any error, dialog or request on the way fails the test. */
async function withReport(files, check, viewport = { width: 1200, height: 1000 }) {
  const [paths, file] = [Object.keys(files).map((name) => path.join(OUT, name)), path.join(OUT, "report.html")];
  Object.values(files).forEach((contents, index) => fs.writeFileSync(paths[index], contents));
  execFileSync(STOWMEM, ["report", ...paths, "-o", file], { stdio: "pipe" });
  paths.forEach((input) => fs.rmSync(input));
  const { size } = fs.statSync(file);
  assert.ok(size < 10_000_000, `${size} bytes`);
  const page = await browser.newPage({ viewport, offline: true });
  const [url, surprises] = [pathToFileURL(file).href, []];
  page.setDefaultTimeout(60_000);
  page.on("pageerror", (error) => surprises.push(error.message));
  page.on("console", (message) => surprises.push(message.text()));
  page.on("dialog", (dialog) => { surprises.push("a dialog"); dialog.dismiss(); });
  page.on("request", (request) => request.url() === url || surprises.push(request.url()));
  await page.goto(url);
  await drawn(page);
  await check(page, size);
  assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth), "it scrolls sideways");
  await page.screenshot({ path: path.join(OUT, `${Object.keys(files)[0].replace(/\W/g, "_")}.png`), fullPage: true });
  await page.close();
  assert.deepEqual(surprises, []);
}

async function drawn(page) {
  await page.waitForSelector("main[aria-busy=false]");
  await page.evaluate(() => new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done))));
}

const shows = async (page, selector, pattern) => assert.match(await page.innerText(selector), pattern);
const press = (page, name) => page.getByRole("button", { name, exact: true }).first().click();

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

/** The point of a chart at which this many operations are done, at a height in bytes. */
async function pointOn(page, id, operations, height) {
  await page.locator(`#${id}`).scrollIntoViewIfNeeded();
  await drawn(page);
  return page.evaluate(([id, operations, height]) => {
    const plot = plots.find(({ canvas }) => canvas.id === id);
    const { x, y } = plot.canvas.getBoundingClientRect();
    return [x + plot.pixelX(operations), y + plot.pixelY(height)];
  }, [id, operations, height]);
}

const fragmented = (tag) => log([
  row("allocate", 0x10000000, 64 * MIB, tag, 64 * MIB),
  row("allocate", 0x14000000, 512, "sliver", 66 * MIB),
  row("allocate", 0x14000200, 16 * MIB, "scratch", 82 * MIB),
  row("allocate", 0x15000200, 8 * MIB, "kv", 90 * MIB),
  row("spill", 0x14000200, 16 * MIB),
  row("free", 0x14000200, 16 * MIB),
  row("allocate failure", 0, 20 * MIB, "logits", 90 * MIB, 100 * MIB),
  row("free", 0x15000200, 8 * MIB),
]);

/** A snapshot of four steps that each keep a block, with 60 frames to a stack. Device 1 runs out. */
function training(name = "step") {
  const frames = (line) => [
    { filename: "/env/site-packages/torch/nn/linear.py", name: "linear", line: 1 },
    { filename: "/app/train.py", name, line },
    ...Array.from({ length: 58 }, (_, depth) => ({ filename: "/app/main.py", name: `level${depth}`, line: 2 })),
  ];
  const [events, marks] = [[], []];
  for (let step = 1; step <= 4; step++) {
    const event = (action, addr, size, line, more) =>
      events.push({ action, addr, size, stream: 0, frames: frames(line), time_us: 1000 * step + events.length, ...more });
    event("alloc", 2 ** 30, 8 * MIB, 10, { stream: 7, pool_id: [0, 1], user_metadata: "scores" });
    event("alloc", 2 ** 31 + step * 2 * MIB, 2 * MIB, 20);
    event("free_completed", 2 ** 30, 8 * MIB, 10, { stream: 7 });
    marks.push(...[["START", -1], ["END", 500]].map(([stage, after]) => ({ name: `Optimizer.step#${name}`, stage, time_us: 1000 * step + after })));
  }
  const oom = { action: "oom", size: 900 * MIB, device_free: 0, frames: frames(99) };
  const weights = { device: 1, address: 2 ** 32, total_size: 64 * MIB, blocks: [{ size: 32 * MIB, state: "active_allocated" }] };
  return JSON.stringify({ segments: [weights], device_traces: [[...events, ...events], [...events, oom]], external_annotations: marks });
}

test("the page opens on the failure, and draws every part", () => withReport({ "failure.csv": fragmented("weights") }, async (page) => {
  await shows(page, "#answer", /only fragmented[^]*20\.00 MiB with 72\.00 MiB live[^]*logits[^]*weights[^]*would have fitted/);
  for (const colour of ["live", "held", "recorded", "failure", "spill"]) {
    assert.ok(await pixelsOf(page, "timeline", colour) > 5, colour);
  }
  assert.ok(await page.evaluate(() => timeline.y.most) > 100 * MIB, "the device's room is off the chart");
  assert.doesNotMatch(await page.innerText("#tree"), /scratch/);
  await press(page, "Peak");
  await shows(page, "#tree", /weights\s+1 block\s+64\.00 MiB\s+72\.7%\s+scratch/);
  await shows(page, "#allocators", /heap[^]*buddy[^]*classes[^]*stack[^]*as recorded\s+90\.00 MiB/);
  assert.equal(await page.locator("#sizes .column").count(), 18);
  await shows(page, "#lifetimes", /never freed/);
}));

test("the device that failed comes first, with whole stacks, steps and growth", () => withReport({ "run.json": training() }, async (page) => {
  await shows(page, "h1", /device 1/);
  await shows(page, "#answer", /step \(app\/train.py:99\)[^]*grows by 2\.00 MiB a step[^]*train.py:20/);
  assert.equal(await page.locator("#request li").count(), 60);
  for (const colour of ["step", "band"]) assert.ok(await pixelsOf(page, "timeline", colour) > 5, colour);
  await press(page, "Start");
  await shows(page, "#moment", /When the recording began: 32\.00 MiB live/);
  await page.click("#ranks button:nth-child(2)");
  await drawn(page);
  await shows(page, "#answer", /No request failed/);
}));

test("any moment opens, by stack, stream, pool and tag, with search", () => withReport({ "moments.json": training() }, async (page) => {
  const point = await pointOn(page, "timeline", 6.5, MIB);
  await page.mouse.click(...point);
  await page.mouse.move(point[0] + 1, point[1]);
  await shows(page, "#tip", /After operation 6, at 1\.004 ms\nlive: 44\.00 MiB\n.*recording: 32\.00 MiB/);
  await shows(page, "#moment", /After operation 6.*in Optimizer.step#step: 44\.00 MiB live in 4 blocks/);
  for (const [grouping, name] of [["Stream", "stream 0x7"], ["Pool", "private pool \\(0, 1\\)"], ["Tag", "scores"]]) {
    await press(page, grouping);
    await shows(page, "#tree", new RegExp(`${name}\\s+1 block\\s+8\\.00 MiB`));
  }
  await press(page, "Call stack");
  await page.fill("#search", "TRAIN.py:20");
  await shows(page, "#moment", /finds 4\.00 MiB in 2 blocks/);
  assert.equal(await page.locator("#tree li").count(), 60);
  const byOperations = await picture(page, "timeline");
  await press(page, "Time");
  assert.ok(await picture(page, "timeline") !== byOperations);
}));

test("a real PyTorch's trace and memory_viz page show its leak", () => {
  const written = (name) => fs.readFileSync(path.join(OUT, "pytorch", name));
  return withReport({ "trace.json": written("trace.json"), "viz.html": written("snapshot.html") }, async (page) => {
    await shows(page, "#answer", /keeps growing[^]*keep_by_mistake[^]*\+3\.00 MiB each/i);
    await page.click("#ranks button:has-text('trace.json')");
    await drawn(page);
    await shows(page, "#moment", /in ProfilerStep#4: 12\.00 MiB live in 4 blocks/);
    await shows(page, "#tree", /keep_by_mistake[^]*aten::zeros/);
  });
});

test("a thin block can be picked, and the map zooms and resets", () => withReport({ "zoom.csv": fragmented("weights") }, async (page) => {
  const whole = [await picture(page, "map"), await picture(page, "timeline")];
  await page.mouse.move(...await pointOn(page, "map", 4.5, 30 * MIB));
  await shows(page, "#tip", /weights\n64\.00 MiB at 0x10000000\n.*never freed/);
  await page.mouse.down();
  await page.mouse.move(...await pointOn(page, "map", 2.5, 70 * MIB));
  await page.mouse.up();
  assert.ok(await picture(page, "map") !== whole[0]);
  await press(page, "Reset");
  assert.ok(await picture(page, "map") === whole[0] && await picture(page, "timeline") === whole[1]);

  const [x, y] = await pointOn(page, "map", 4.5, 64 * MIB);
  await page.mouse.click(x, y + 2);
  await shows(page, "#block", /sliver\s+512 B at 0x14000000/);
}));

test("the keyboard reaches moments, branches and blocks", () => withReport({ "keys.csv": fragmented("weights") }, async (page) => {
  const type = async (...keys) => { for (const key of keys) await page.keyboard.press(key); };
  const tabTo = async (selector) => {
    for (let left = 40; !await page.evaluate((wanted) => document.activeElement.matches(wanted), selector); left--) {
      assert.ok(left > 0, `Tab never reaches ${selector}`);
      await type("Tab");
    }
  };
  await tabTo("#timeline");
  await type("Home", "ArrowRight", "ArrowRight", "ArrowRight");
  assert.match(await page.getAttribute("#timeline", "aria-valuetext"), /After operation 3: 80\.00 MiB live/);
  await tabTo("#tree summary");
  await type("Enter");
  await page.waitForSelector("#tree >> text=64.00 MiB each");
  await tabTo("#map");
  await type("ArrowUp", "ArrowUp");
  await shows(page, "#block", /sliver/);
}, PHONE));

test("show all shows all", () => {
  const rows = Array.from({ length: 700 }, (_, index) => row("allocate", index + 1, 1000 + index, `tag ${index}`));
  return withReport({ "many.csv": log(rows) }, async (page) => {
    await page.click("#tree .more");
    assert.equal(await page.locator("#tree > details").count(), 700);
  });
});

test("tags, frames, annotations and file names stay text", () => {
  const text = '</script><img src=x onerror="alert`1`"><!-- &amp; {data} \u2028';
  const name = "<img src=x onerror=alert(1)>.csv";
  return withReport({ [name]: fragmented(text), "frames.json": training(text) }, async (page) => {
    await page.click("#tree summary >> nth=1");
    assert.ok((await page.textContent("#tree")).includes(text) && (await page.textContent("#when")).includes(text));
    await page.click("#ranks button:nth-child(2)");
    await page.mouse.move(...await pointOn(page, "map", 4.5, 30 * MIB));
    assert.equal(await page.textContent("h1"), name);
    assert.equal(await page.textContent("#tree .name"), text);
    assert.ok((await page.textContent("#tip")).startsWith(text));
    assert.equal(await page.locator("img").count(), 0);
  }, PHONE);
});

test("a file that lacks addresses, streams or events says so", async () => {
  await withReport({ "timeline.gz": sample("timeline.raw.json.gz") }, async (page) => {
    await shows(page, "#map-note", /no addresses/);
    await shows(page, "#notes", /no addresses, streams/);
    await shows(page, "#tree", /gradient\s+7 blocks/);
    assert.doesNotMatch(await page.innerText("#groupings"), /Stream/);
  });
  const segments = [{ address: 0, total_size: 512, blocks: [{ size: 512, state: "active_allocated" }] }];
  await withReport({ "state.json": JSON.stringify({ segments }) }, async (page) => {
    await shows(page, "#moment", /When the file was written: 512 B live/);
    assert.ok(await page.isHidden("#timeline"));
  });
  await withReport({ "only_a_failure.csv": log([row("allocate failure", 0, MIB)]) }, (page) => shows(page, "#answer", /Out of memory/));
});

test("forty ranks with names that don't compress make one page", () => {
  const rank = (number) => log(Array.from({ length: 2000 }, (_, index) =>
    row("allocate", index + 1, 4096 + (number * 7) % 40, randomBytes(200).toString("base64"))));
  const files = Object.fromEntries(Array.from({ length: 40 }, (_, number) => [`rank${number}.csv`, rank(number)]));
  return withReport(files, async (page) => {
    await shows(page, "h1", /^rank17\.csv$/);
    await page.click("#ranks .more");
    await page.click("#ranks button.line >> nth=31");
    await drawn(page);
    await shows(page, "#moment", /7\.83 MiB live/);
    await shows(page, "#ranking-note", /32 of 40/);
  });
});

test("a million events make a page whose moments are exact", () => {
  const [blocks, kept, rows] = [500_000, 64, []];
  const block = (index) => [0x7f0000000000 + index * 2 ** 24, 256 + (index * 7919) % 1_000_003];
  const live = [0];
  const add = (action, index, tag) => {
    rows.push(row(action, ...block(index), tag));
    live.push(live.at(-1) + (action === "free" ? -1 : 1) * block(index)[1]);
  };
  for (let index = 0; index < blocks + kept; index++) {
    if (index < blocks) add("allocate", index, `<layer ${index % 50_000}> `.repeat(4));
    if (index >= kept) add("free", index - kept);
  }
  return withReport({ "million.csv": log(rows) }, async (page, bytes) => {
    await shows(page, "#subtitle", /1,000,000 operations/);
    await shows(page, "#map-note", /of 500,000 blocks/);
    await page.fill("#operation", "654321");
    await page.keyboard.press("Enter");
    const [at, inTree] = await page.evaluate(() => [trace.moments[trace.now], totalOf(tree.bunches()).bytes]);
    assert.ok(Math.abs(at - 654_321) < 2000 && inTree === live[at], `${inTree} bytes after ${at}`);
    const frame = await page.evaluate(() => {
      const start = performance.now();
      plots[1].zoom(0.5);
      plots.forEach((plot) => plot.draw());
      return performance.now() - start;
    });
    console.log(`a million events: ${bytes} bytes, ${frame.toFixed(0)} ms to redraw`);
  });
});
