// Pages that the decoder wrote, in Chromium, with real keys and clicks.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { after, test } from "node:test";
import { chromium } from "playwright-core";
import { AWAITS_V2, DUMP_V1, TARGET, V2, V3, V4, decoder } from "./support.js";

const dir = mkdtempSync(`${tmpdir()}/pages-`);
const browser = await chromium.launch({ executablePath: "/usr/bin/chromium", chromiumSandbox: process.getuid() !== 0 });
const problems = [];
let pages = 0;
after(async () => {
  await browser.close();
  rmSync(dir, { recursive: true });
  assert.deepEqual(problems, []);
});

async function open(command, options = {}) {
  const file = `${dir}/${pages++}.html`;
  decoder(...command, "-o", file);
  const page = await browser.newPage({ viewport: { width: 1280, height: 1400 }, permissions: ["clipboard-read", "clipboard-write"], ...options });
  page.on("pageerror", (error) => problems.push(error.stack));
  page.on("request", (request) => request.url().startsWith(`file://${file}`) || problems.push(request.url()));
  await page.goto(`file://${file}`);
  return page;
}

const cause = (page, name) => page.locator("#causes tbody tr", { hasText: name });
const plain = (text) => text.replaceAll("`", "");
const texts = (page, selector) => page.locator(selector).allTextContents();

const isInSight = (page, selector) => page.locator(selector).evaluate((element) => {
  const { top, bottom } = element.getBoundingClientRect();
  return top >= 0 && bottom <= innerHeight;
});

/** Runs a scene of `cases`, and returns the folder with its recording. */
function record(...scene) {
  const cwd = mkdtempSync(`${dir}/scene-`);
  execFileSync(`${TARGET}/cases`, scene, { cwd, stdio: "ignore" });
  return cwd;
}

/** A recording of polls that compute on one core, beside programs that do the same. */
function starved() {
  const cwd = mkdtempSync(`${dir}/scene-`);
  const script = "for _ in 1 2 3; do timeout 20 sh -c 'while :; do :; done' & all=\"$all $!\"; done; $0 victims; kill $all";
  execFileSync("taskset", ["--cpu-list", "0", "sh", "-c", script, `${TARGET}/cases`], { cwd, stdio: "ignore" });
  return cwd;
}

const json = (...inputs) => JSON.parse(decoder("report", ...inputs, "--json"));

async function ticket(page) {
  await page.click("#copy");
  await page.locator("#copied", { hasText: "Copied" }).waitFor();
  return page.evaluate(() => navigator.clipboard.readText());
}

/** For each cause, the pixels that have its colour, weighed by their opacity, and one that is wholly so. */
const paint = (page) => page.evaluate(() => {
  const canvas = byId("lanes");
  const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  return report.causes.map(({ title }, rank) => {
    const pen = Object.assign(document.createElement("canvas").getContext("2d"), { fillStyle: colour(rank) });
    const rgb = [1, 3, 5].map((at) => parseInt(pen.fillStyle.slice(at, at + 2), 16));
    const found = { title, area: 0 };
    for (let at = 0; at < pixels.length; at += 4) {
      if (rgb.some((value, index) => Math.abs(pixels[at + index] - value) > 24)) continue;
      found.area += pixels[at + 3] / 255;
      if (pixels[at + 3] === 255) found.position ??= { x: ((at / 4) % canvas.width) + 0.5, y: Math.floor(at / 4 / canvas.width) + 0.5 };
    }
    return found;
  });
});

test("it shows what the terminal does, with warnings first and names as text", async () => {
  const page = await open(["report", V3]);
  const { alerts, warnings, causes: [first] } = JSON.parse(decoder("report", V3, "--json"));
  assert.deepEqual(await texts(page, "h1 + #alerts p"), [...new Set([...alerts, ...warnings])].map(plain));
  const detail = await page.textContent("#detail");
  for (const part of [first.place, first.advice, first.state, ...first.details]) assert.ok(detail.includes(plain(part)), part);
  assert.match(await page.textContent("#findings-first"), /Stuck.*waits in a sleep/);
  await cause(page, "bad <img").click();
  assert.match(await page.textContent("#detail"), /<\/script><img src=x/);
  assert.deepEqual([await page.locator("img").count(), await page.title()], [0, "make_fixture: slow and stuck tasks"]);
});

test("everything can be done by keyboard", async () => {
  const page = await open(["report", V3]);
  const tabTo = async (selector) => {
    for (let presses = 0; !(await page.locator(`${selector}:focus`).count()); presses++) {
      assert.ok(presses < 60, selector);
      await page.keyboard.press("Tab");
    }
  };
  await tabTo("#lanes");
  const seen = new Set([await page.textContent("#window")]);
  for (const key of ["+", "ArrowRight", "0"]) await page.keyboard.press(key).then(async () => seen.add(await page.textContent("#window")));
  assert.equal(seen.size, 3);
  await tabTo("#causes tr:nth-child(2)");
  await page.keyboard.press("Enter");
  assert.match(await page.textContent("#detail .name"), /hash_password/);
  await tabTo("#polls tr");
  await page.keyboard.press("Space");
  assert.match(await page.textContent("#detail"), /labelled POST \/login/);
  await tabTo("#search");
  await page.keyboard.type("HASH_");
  assert.match(await page.textContent("#matches"), /100%/);
  await tabTo("#flame .match");
});

test("a ticket is short and has the stack, and the address keeps the selection", async () => {
  const page = await open(["report", V3]);
  await page.click("#polls tbody tr");
  await page.click("#zoom-in");
  assert.match(await page.textContent("#detail"), /⋯ \d+ hidden/);
  await page.click("#copy");
  const ticket = await page.evaluate(() => navigator.clipboard.readText());
  assert.match(ticket, / on \S+ \d+, from 2026-\S+ \S+ UTC.*make_fixture\.rs:\d+.*std::thread.*From 2026/s);
  assert.ok(ticket.length < 4000);
  assert.ok(await isInSight(page, "#copied"));
  await page.waitForURL(/poll=\d+&from=/);
  const before = await texts(page, "#window, #detail");
  await page.reload();
  assert.deepEqual(await texts(page, "#window, #detail"), before);
});

test("dragging over a name selects its text", async () => {
  const page = await open(["report", V3]);
  const title = cause(page, "hash_password").locator(".title");
  // At the edge of the window, the drag would scroll.
  await title.evaluate((element) => element.scrollIntoView({ block: "center" }));
  const { x, y, width } = await title.boundingBox();
  await page.mouse.move(x + 1, y + 8);
  await page.mouse.down();
  await page.mouse.move(x + width - 1, y + 8, { steps: 4 });
  await page.mouse.up();
  assert.equal(await page.evaluate(() => `${getSelection()}`), "make_fixture::hash_password");
  assert.equal(await page.locator("[aria-selected=true]").count(), 0);
});

test("waiting has a flame graph and a time axis, and a slow request is a bar of its parts", async () => {
  const [page, report] = [await open(["report", AWAITS_V2]), JSON.parse(decoder("report", AWAITS_V2, "--json"))];
  const widths = await page.locator(".parts").first().locator("span").evaluateAll((parts) => parts.map((part) => parseFloat(part.style.width)));
  const { waiting_ns, duration_ns } = report.requests[0].slowest[0];
  assert.ok(Math.abs(widths.reduce((sum, width) => sum + width) - 100) < 0.01 && Math.abs(widths[2] - (100 * waiting_ns) / duration_ns) < 0.01);
  assert.equal(await page.locator(".lane").first().locator("span").count(), report.awaits[0].over_time.length);
  const frame = page.locator("#waiting-flame").getByRole("button", { name: /requests::cart/ }).first();
  await frame.click();
  assert.equal((await frame.boundingBox()).width, (await page.locator("#waiting-flame").boundingBox()).width);
});

test("Escape in the search box clears only the search", async () => {
  const page = await open(["report", V3]);
  await cause(page, "hash_password").click();
  await page.locator("#search").fill("nothing like it");
  assert.equal(await page.locator("#matches").textContent(), "Nothing matches");
  await page.keyboard.press("Escape");
  assert.deepEqual([await page.locator("#search").inputValue(), await page.locator("#causes [aria-selected=true]").count()], ["", 1]);
});

test("a filter is named, and the timeline fits it", async () => {
  const [{ start_unix_ns }] = decoder("longpolls", V3, "--json", "--label", "POST /login").split("\n", 1).map(JSON.parse);
  const since = new Date(start_unix_ns / 1e6).toISOString();
  const page = await open(["report", V3, "--since", since]);
  assert.match(await page.textContent("#header"), /Only polls from 2026/);
  assert.ok((await page.textContent("#window")).startsWith(since.replace("T", " ").slice(0, 21)));
});

for (const colorScheme of ["light", "dark"]) {
  test(`a narrow ${colorScheme} window is usable`, async () => {
    const page = await open(["report", V3], { colorScheme, viewport: { width: 700, height: 900 } });
    await page.uncheck("#fold");
    await page.click("#flame button:last-child");
    assert.ok(await page.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
    assert.ok((await cause(page, "hash_password").locator(".title").boundingBox()).height < 24);
    const colours = await page.locator("#alerts p").first().evaluate((alert) => [getComputedStyle(alert).color, getComputedStyle(alert).backgroundColor]);
    const linear = (value) => (value <= 10 ? value / 3294.6 : ((value / 255 + 0.055) / 1.055) ** 2.4);
    const light = colours.map((colour) => colour.match(/\d+/g).reduce((sum, value, index) => sum + linear(+value) * [0.2126, 0.7152, 0.0722][index], 0.05));
    assert.ok(Math.max(...light) / Math.min(...light) >= 4.5);
    const cut = await page.locator("#flame button", { hasText: "…" }).evaluateAll((all) => all.map((box) => box.title.includes(`${box.textContent.slice(1)}: `)));
    assert.ok(cut.every(Boolean));
  });
}

test("a page of several days has dates, and the causes follow the window", async () => {
  const earlier = readFileSync(V2);
  for (let chunk = 0; chunk < earlier.length; chunk += Number(earlier.readBigInt64BE(chunk + 8))) {
    earlier.writeBigInt64BE(earlier.readBigInt64BE(chunk + 32) - 3n * 86_400_000_000_000n, chunk + 32);
  }
  writeFileSync(`${dir}/earlier.jfr`, earlier);
  const page = await open(["report", `${dir}/earlier.jfr`, V3]);
  assert.deepEqual((await page.evaluate(() => ticks().map(({ date }) => date).filter(Boolean))).slice(-3), ["2026-12-23", "2026-12-24", "2026-12-25"]);
  const count = () => cause(page, "read_config").locator("td").nth(3).textContent();
  assert.equal(await count(), "8");
  const { x, y, width } = await page.locator("#lanes").boundingBox();
  await page.keyboard.down("Shift");
  await page.mouse.move(x + width - 200, y + 5);
  await page.mouse.down();
  await page.mouse.move(x + width + 5, y + 5, { steps: 4 });
  await page.mouse.up();
  await page.keyboard.up("Shift");
  assert.equal(await count(), "4");
  await page.click("#show-all");
  assert.equal(await count(), "8");
});

test("past the cut, colour follows time, a click opens what is under it, and a cause brings its lanes", async () => {
  execFileSync(`${TARGET}/examples/make_crowd`, { cwd: dir });
  const page = await open(["report", `${dir}/crowd.jfr`]);
  assert.match(await page.textContent("#cut"), /longest 50000 of 53\d{3}/);
  const [most, some] = await paint(page);
  const times = await page.evaluate(() => [0, 1].map((rank) => polls.flatMap((poll) => poll.shares).reduce((sum, [its, ns]) => sum + (its === rank) * ns, 0)));
  const error = some.area / most.area / (times[1] / times[0]);
  assert.ok(error > 0.6 && error < 1.4, `${error}`);
  for (const { title, position } of [most, some]) {
    await page.click("#lanes", { position });
    assert.ok((await texts(page, "#detail .name")).some((name) => name.startsWith(title)), title);
  }
  await cause(page, "send_mail").click();
  const painted = (await paint(page)).filter(({ area }) => area > 20);
  assert.deepEqual(painted.map(({ title, position }) => [title, position.y < 22]), [["make_crowd::send_mail", true]]);
  assert.match(await cause(page, "send_mail").textContent(), /% blocked, \d+% on the CPU|% on the CPU, \d+% blocked/);
});

test("a diff page lists each change", async () => {
  const page = await open(["diff", V2, V3]);
  const { verdict, causes } = JSON.parse(decoder("diff", V2, V3, "--json"));
  assert.deepEqual([await page.textContent("#verdict"), await texts(page, "#changes td:first-child")], [plain(verdict), causes.map(({ change, undecided }) => (undecided ? "unsure" : change))]);
  assert.ok(causes.length >= 3);
});

test("waits, victims, parked tasks and processes read as in the terminal", async () => {
  const [page, printed] = [await open(["report", V4]), decoder("report", V4, "--top", "100")];
  const { lead, waits, parked, causes } = JSON.parse(decoder("report", V4, "--json"));
  await page.evaluate(() => select({ cause: 0 }));
  const shown = await page.textContent("body").then((text) => text.slice(0, text.indexOf('{"')));
  const harm = causes[0].details.filter((detail) => /^delayed|^seen in/.test(detail));
  assert.ok(waits.length >= 5 && harm.length === 2 && /cases \d+ on /.test(harm[1]));
  for (const part of [...lead, ...waits.flatMap((wait) => [wait.headline, wait.advice, ...wait.details]), parked[0].text[0], ...harm]) {
    assert.ok(shown.includes(plain(part)) && printed.includes(part), part);
  }
  assert.ok(!shown.includes("`"));
});

test("a recording that is cut short says so first, and in its ticket", async () => {
  writeFileSync(`${dir}/cut.jfr`, readFileSync(V3).subarray(0, -500));
  const page = await open(["report", `${dir}/cut.jfr`]);
  assert.match(await page.textContent("#alerts"), /cut\.jfr/);
  await page.click("#copy");
  assert.match(await page.evaluate(() => navigator.clipboard.readText()), /cut\.jfr/);
});

test("search finds folded frames, Escape undoes every zoom, and an empty view says so", async () => {
  const page = await open(["report", record("frozen")]);
  assert.match(await page.textContent("#detail .source"), /thread::sleep/);
  await page.fill("#search", "tokio::runtime::task");
  assert.doesNotMatch(await page.textContent("#matches"), / 0%/);
  for (const undo of [() => page.keyboard.press("Escape"), () => page.click("#show-all")]) {
    await page.click("#flame button:last-child");
    await page.evaluate(() => select({ from: 0, to: 1, cause: 0 }));
    assert.match(await page.textContent("#empty"), /This cause has no long poll/);
    await undo();
    assert.deepEqual([await page.evaluate(() => state.flame), await page.textContent("#empty")], [[], ""]);
  }
  assert.match(await (await open(["report", V3])).textContent("#findings-last"), /Excused.*read_config/s);
});

for (const width of [390, 640, 1280]) {
  test(`at ${width} px a tap shows its result, and nothing is wider than the window`, async () => {
    const page = await open(["report", V4], { viewport: { width, height: 720 }, hasTouch: true });
    for (const [target, title] of [["#findings button", /^This /], ["#causes tbody tr", /This cause/], ["#polls tbody tr", /This poll/]]) {
      await page.locator(target).first().tap();
      assert.match(await page.textContent("#detail-title"), title);
      assert.ok(await isInSight(page, "#detail-title") && await isInSight(page, "#detail p >> nth=0"), target);
      await page.keyboard.press("Escape");
    }
    assert.ok(width > 390 || await page.locator(".scroll").evaluateAll((all) => all.every((box) => box.scrollWidth <= box.clientWidth)));
    for (const each of [page, await open(["diff", V2, V3], { viewport: { width, height: 800 } })]) {
      assert.ok(await each.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
    }
  });
}

test("each finding can be picked, shown in time and copied, with the JSON's figures", async () => {
  const kinds = new Set();
  for (const input of [V4, AWAITS_V2, DUMP_V1, record("starved_buffer"), record("restless"), starved()]) {
    const [page, { findings, causes }] = [await open(["report", input]), json(input)];
    for (const button of await page.locator("#findings button").all()) {
      const { kind, index, headline, details, occurrences } = findings[await button.getAttribute("data-finding")];
      await button.click();
      const copied = await ticket(page);
      for (const part of kind === "cause" ? [causes[index].figures, ...details] : [headline, ...details]) assert.ok(copied.includes(part), part);
      const drawn = await page.evaluate(() => lanes.reduce((sum, { times, columns }) => sum + (times?.length ?? Math.sign(columns.length)), 0));
      assert.ok(drawn > 0 && (kind === "cause" || drawn === occurrences.length), `${kind}: ${drawn}`);
      kinds.add(kind);
    }
    const words = await page.locator("body").innerText();
    assert.doesNotMatch(words, /(?<![\d.])1 (polls|waits|tasks|frames|samples)|0\.00 ns|undefined|NaN/);
    assert.equal(await page.locator("#privacy").isVisible(), findings.length > 0);
  }
  assert.deepEqual([...kinds].sort(), ["await", "busy", "cause", "lack_of_cpu", "proof", "unpolled", "wait"]);
});

test("with nothing picked, the ticket is of the hang, and a stuck poll's has its diagnosis", async () => {
  for (const inputs of [[record("deadlock")], [record("deadlock"), record("victims")]]) {
    const [first] = json(...inputs).findings;
    assert.ok(first.kind === "wait" && (await ticket(await open(["report", ...inputs]))).startsWith(first.headline));
  }
  const stuck = record("guard_over_a_query");
  const page = await open(["report", stuck]);
  assert.match(await ticket(page), /stalls\.rs:\d+ may hold it/);
  await page.evaluate(() => select({ poll: polls.findLast(({ finished }) => !finished).index }));
  assert.match(await ticket(page), /Stuck: thread \d+/);
});

test("on a merged page each finding, lane and parked row names its process and host", async () => {
  const [page, { findings, parked, processes }] = [await open(["report", V4]), json(V4)];
  const names = processes.map(({ program, process_id, host }) => `${program} ${process_id} on ${host}`);
  const isNamed = (text) => names.some((name) => text.includes(name));
  assert.ok(names.length > 1 && parked.length > 0 && parked.every(({ text }) => isNamed(text[0])));
  assert.ok(findings.every(({ details }) => details.some(isNamed)) && (await texts(page, "#findings li:not(.rest)")).every(isNamed));
  const lanes = await page.evaluate(() => lanes.map(({ name, process }) => [name, process]));
  let heading = null;
  for (const [name, process] of lanes) {
    if (process === undefined) heading = name;
    assert.ok(isNamed(heading) && (process ?? heading) === heading, name);
  }
  assert.ok((await texts(page, "#polls tbody tr")).every(isNamed) && isNamed(decoder("tasks", V4)));
});

test("where polls lacked a CPU, a poll's parts add up and a cause has one longest poll", async () => {
  const input = starved();
  const [page, { causes }] = [await open(["report", input]), json(input)];
  const nanos = (text) => parseFloat(text) * { ns: 1, us: 1e3, µs: 1e3, ms: 1e6, s: 1e9 }[text.split(" ")[1]];
  const all = [];
  // The scene plants three long polls. The machine's host can pause the process during one, and the page then says that.
  for (const row of [0, 1, 2]) {
    await page.locator("#polls tbody tr").nth(row).click();
    const [length, parts] = await texts(page, "#detail p");
    const sum = parts.match(/[\d.]+ [mun]?s\b/g).reduce((sum, part) => sum + nanos(part), 0);
    assert.ok(Math.abs(sum / nanos(length) - 1) < 0.02, `${length}: ${parts}`);
    all.push(parts);
  }
  assert.match(all.join("\n"), /for a core/);
  for (const [rank, { longest_poll_ns }] of causes.entries()) {
    await page.evaluate((cause) => select({ cause, poll: null }), rank);
    const lengths = (await page.textContent("#detail")).match(/(?<=longest poll:? )[\d.]+ \S?s/gi);
    assert.ok(lengths.every((text) => Math.abs(nanos(text) / longest_poll_ns - 1) < 0.006), `${lengths}`);
  }
  assert.ok(causes.length > 0);
});

test("a zoom keeps the order of the findings, and the list accounts for every number", async () => {
  const inputs = [V3, V4];
  const [page, { findings }] = [await open(["report", ...inputs]), json(...inputs)];
  const order = () => page.locator("#causes tbody tr").evaluateAll((rows) => rows.map((row) => +row.dataset.cause));
  const expected = findings.filter(({ kind }) => kind === "cause").map(({ index }) => index);
  assert.deepEqual(await order(), expected);
  await page.evaluate(() => select({ from: 0.001, to: periodMs }));
  assert.deepEqual(await order(), expected);
  const numbers = await page.locator("#findings li").evaluateAll((items) => items.flatMap((item) => {
    if (item.value) return [item.value];
    const [first, last = first] = item.textContent.match(/\d+/g).map(Number);
    return Array.from({ length: last - first + 1 }, (_, step) => first + step);
  }));
  assert.ok(await page.locator("#findings .rest").count() > 0);
  assert.deepEqual(numbers, findings.map((_, index) => index + 1));
});

test("a leak has its counts with their times, and its rate", async () => {
  const page = await open(["report", record("leak")]);
  // Waking all those tasks at the end can be a long poll, which then leads.
  await page.locator("#findings li", { hasText: "grew from" }).getByRole("button").first().click();
  assert.match(await ticket(page), /grew from \d+ at \d\d:\d\d:\d\d to \d+ at \S+ UTC, by \d+ a second/);
});

test("the address keeps a finding, the flame graph's zoom and the Fold box, and opens at them", async () => {
  const page = await open(["report", V4], { viewport: { width: 1280, height: 720 } });
  await page.uncheck("#fold");
  await page.locator("#flame button").nth(2).click();
  await page.waitForURL(/fold=no&flame=/);
  const boxes = await texts(page, "#flame button");
  await page.reload();
  assert.deepEqual([await texts(page, "#flame button"), await page.isChecked("#fold"), await isInSight(page, "#search")], [boxes, false, true]);
  await page.keyboard.press("Escape");
  await page.evaluate(() => pickFinding(occurrences.at(-1).finding));
  await page.waitForURL(/#finding=\d+/);
  const detail = await page.textContent("#detail");
  await page.reload();
  assert.deepEqual([await page.textContent("#detail"), await isInSight(page, "#detail-title")], [detail, true]);
});

test("a diff page names its recordings, and shows a wait that only moved", async () => {
  const [before, after] = [record("lock_queue", "blocking"), record("lock_queue")];
  const page = await open(["diff", before, after]);
  const header = await page.textContent("#header");
  assert.ok(header.includes(before) && header.includes(after), header);
  assert.ok((await texts(page, "#changes td:first-child")).includes("moved"));
});

test("a diff page has a row for each kind of change, and a poll names its span", async () => {
  execFileSync(`${TARGET}/examples/make_changes`, { cwd: dir });
  const diff = await open(["diff", `${dir}/old.jfr`, `${dir}/new.jfr`], { viewport: { width: 390, height: 800 } });
  const expected = { added: "new", grown: "worse", mended: "gone", shrunk: "better", steady: "same", stray: "unsure" };
  for (const [name, change] of Object.entries(expected)) {
    const cells = await diff.locator("#changes tr", { hasText: `make_changes::${name}` }).locator("td").allTextContents();
    assert.deepEqual([cells[0], /a minute/.test(cells[2]), /a minute/.test(cells[3])], [change, !["added", "stray"].includes(name), name !== "mended"]);
  }
  assert.ok(await diff.evaluate(() => document.documentElement.scrollWidth <= innerWidth));
  const page = await open(["report", `${dir}/old.jfr`]);
  await page.click("#polls tbody tr");
  assert.match(await page.textContent("#detail"), /during request.*request_id.\d+/);
});
