// What does not follow the timeline: the ranking of all findings, parked tasks, excused time and notes.

/** @type {(heading: string, children: HTMLElement[]) => HTMLElement[]} */
const section = (heading, children) => (children.length ? [make("section", "", make("h2", "", heading), ...children)] : []);

/** @type {(places: object[], figures: (place: object) => string) => HTMLElement[]} */
const placeList = (places, figures) => places.slice(0, 20).map((place) => make("p", "name", ...named(place.title, place.place), `  ${figures(place)}`));

/** The table of causes has them all, so this list needs only those that are among its first few entries. */
const CAUSES_LISTED_UP_TO = 3;
const MAX_FINDINGS = 100;

/** One entry of the ranking, as the terminal has it. @type {(index: number) => HTMLElement} */
function findingItem(index) {
  const { headline, figures, details, advice } = report.findings[index];
  const title = Object.assign(make("button", "", headline), { onclick: () => pickFinding(index) });
  title.dataset.finding = index;
  const lines = [...paragraphs(figures ? [figures] : []), ...paragraphs(details, "code"), ...paragraphs(advice ? [`Fix: ${advice}`] : [], "fix")];
  return Object.assign(make("li", "", title, ...lines), { value: index + 1 });
}

/** Each entry keeps its number, and a line stands for each run of those that are left out. @type {() => HTMLElement[]} */
function findingItems() {
  const items = [];
  let firstLeftOut = null;
  for (const [index, { kind }] of report.findings.entries()) {
    if (items.length >= MAX_FINDINGS) return [...items, make("li", "rest", `The JSON has all ${report.findings.length} findings.`)];
    if (kind !== "cause" || index < CAUSES_LISTED_UP_TO) {
      firstLeftOut = null;
      items.push(findingItem(index));
    } else if (firstLeftOut === null) {
      firstLeftOut = index;
      items.push(make("li", "rest", `${index + 1} is another cause, in the table of causes.`));
    } else {
      items.at(-1).textContent = `${firstLeftOut + 1} to ${index + 1} are other causes, in the table of causes.`;
    }
  }
  return items;
}

function showFindings() {
  showVerdict(report);
  byId("lead").append(...paragraphs(report.lead));
  const stuck = report.stuck.flatMap(({ text: [headline, ...rest] }) => [make("p", "own", headline), ...paragraphs(rest, "code")]);
  const list = Object.assign(make("ol", "", ...findingItems()), { id: "findings" });
  byId("findings-first").append(...section("Stuck when the recording ended", stuck), ...section("Findings, the worst first", report.findings.length ? [list] : []));
  byId("findings-last").append(
    ...section("Where most tasks were parked in the end", report.parked.flatMap(({ text: [headline, ...callers] }) => paragraphs([headline, ...callers.map((caller) => `    ${caller}`)], "code"))),
    ...section("Excused, by allow_blocking or block_in_place", placeList(report.excused_places, (place) => `${duration(place.total_ns)}, longest ${duration(place.max_ns)}`)),
    ...section("The hottest functions", paragraphs(report.hottest.slice(0, 30).map((hot) => `${hot.share.toFixed(1).padStart(5)}% ${hot.function}`), "code")),
    ...section("Notes", paragraphs(report.notes, "code")),
  );
}
