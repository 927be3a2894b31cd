// Starts the report, and redraws the parts that a change touches.

/** @type {[() => void, string[]][]} */
const VIEWS = [
  [showTimeline, ["from", "to", "finding", "cause", "poll"]],
  [showCauses, ["from", "to"]],
  [showPolls, ["from", "to", "cause"]],
  [markPicked, ["from", "to", "finding", "cause", "poll"]],
  [showDetail, ["from", "to", "finding", "cause", "poll", "fold"]],
  [showFlame, ["from", "to", "cause", "search", "flame", "fold"]],
  [() => (byId("search").value = state.search), ["search"]],
  [() => (byId("fold").checked = state.fold), ["fold"]],
  [revealDetail, ["finding", "cause", "poll"]],
];

const programs = [...new Set(report.processes.map(({ program }) => program))];
if (programs.length) document.title = `${programs.slice(0, 3).join(", ")}: slow and stuck tasks`;
showFindings();
showWaiting();
byId("explorer").hidden = polls.length === 0 && report.findings.length === 0;
for (const part of document.querySelectorAll(".of-polls")) part.hidden = polls.length === 0;
readFragment();
// The address says where to open, and not where the page was last scrolled to.
if (location.hash.length > 1) history.scrollRestoration = "manual";
if (isZoomed()) byId("explorer").scrollIntoView();
VIEWS.forEach(([show]) => show());
if (state.flame.length || state.search) byId("search").scrollIntoView();
listeners.push((changed) => VIEWS.filter(([, keys]) => keys.some((key) => changed.has(key))).forEach(([show]) => show()));

steerTimeline();
addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  if (event.target === byId("search")) select({ search: "" });
  else showAll();
});
byId("search").oninput = (event) => select({ search: event.target.value });
byId("fold").onchange = (event) => select({ fold: event.target.checked });
byId("copy").onclick = copyDetail;
addEventListener("hashchange", readFragment);
addEventListener("resize", () => [showTimeline(), showFlame(), showWaitingFlame()]);
matchMedia("(prefers-color-scheme: dark)").onchange = showTimeline;
