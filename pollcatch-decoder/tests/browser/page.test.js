// Pages that the decoder wrote, in Chromium, with real keys and clicks.

import assert from "node:assert/strict";
import { execFileSync } from "node:child_process";
import { mkdtempSync, readFileSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { after, test } from "node:test";
import { chromium } from "playwright-core";
import { TARGET, V2, V3, decoder } from "./support.js";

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
const texts = (page, selector) => page.locator(selector).allTextContents();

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
  const { alerts, causes: [first] } = JSON.parse(decoder("report", V3, "--json"));
  assert.deepEqual(await texts(page, "h1 + #alerts p"), alerts);
  const detail = await page.textContent("#detail");
  for (const part of [first.place, first.advice, first.state, ...first.details]) assert.ok(detail.includes(part), part);
  assert.match(await page.textContent("#findings-first"), /Stuck.*waits in a sleep/);
  await cause(page, "bad <img").click();
  assert.match(await page.textContent("#detail"), /<\/script><img src=x/);
  assert.deepEqual([await page.locator("img").count(), await page.title()], [0, "Long polls"]);
});

test("everything can be done by keyboard", async () => {
  const page = await open(["report", V3]);
  const tabTo = async (selector) => {
    for (let presses = 0; !(await page.locator(`${selector}:focus`).count()); presses++) {
      assert.ok(presses < 30, selector);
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

test("a ticket has the whole stack, and the address keeps the selection", async () => {
  const page = await open(["report", V3]);
  await page.click("#polls tbody tr");
  await page.click("#zoom-in");
  assert.match(await page.textContent("#detail"), /⋯ \d+ hidden/);
  await page.click("#copy");
  const ticket = await page.evaluate(() => navigator.clipboard.readText());
  assert.match(ticket, / on \S+ \d+, from 2026-\S+ \S+ UTC.*make_fixture\.rs:\d+.*std::thread.*From 2026/s);
  assert.doesNotMatch(ticket, /hidden/);
  await page.waitForURL(/poll=\d+&from=/);
  const before = await texts(page, "#window, #detail");
  await page.reload();
  assert.deepEqual(await texts(page, "#window, #detail"), before);
});

test("dragging over a name selects its text", async () => {
  const page = await open(["report", V3]);
  const { x, y, width } = await cause(page, "hash_password").locator(".title").boundingBox();
  await page.mouse.move(x + 1, y + 8);
  await page.mouse.down();
  await page.mouse.move(x + width - 1, y + 8, { steps: 4 });
  await page.mouse.up();
  assert.equal(await page.evaluate(() => `${getSelection()}`), "make_fixture::hash_password");
  assert.equal(await page.locator("[aria-selected=true]").count(), 0);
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
  assert.deepEqual([await page.textContent("#verdict"), await texts(page, "#changes td:first-child")], [verdict, causes.map(({ change, undecided }) => (undecided ? "unsure" : change))]);
  assert.ok(causes.length >= 3);
});
