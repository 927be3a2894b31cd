// Starts the report, and redraws the parts that a change touches.

/** @type {[() => void, string[]][]} */
const VIEWS = [
  [showTimeline, ["from", "to", "cause", "poll"]],
  [showCauses, ["from", "to"]],
  [showPolls, ["from", "to", "cause"]],
  [markPicked, ["from", "to", "cause", "poll"]],
  [showDetail, ["from", "to", "cause", "poll"]],
  [() => (state.poll ?? state.cause) !== null && hasStarted && revealDetail(), ["cause", "poll"]],
  [showFlame, ["from", "to", "cause", "search"]],
  [() => (byId("search").value = state.search), ["search"]],
];

let hasStarted = false;
showFindings();
showWaiting();
byId("explorer").hidden = polls.length === 0;
readFragment();
VIEWS.forEach(([show]) => show());
listeners.push((changed) => VIEWS.filter(([, keys]) => keys.some((key) => changed.has(key))).forEach(([show]) => show()));

hasStarted = true;
steerTimeline();
addEventListener("keydown", (event) => {
  if (event.key !== "Escape") return;
  if (event.target === byId("search")) select({ search: "" });
  else showAll();
});
byId("search").oninput = (event) => select({ search: event.target.value });
byId("fold").onchange = () => [showDetail(), showFlame()];
byId("copy").onclick = copyDetail;
addEventListener("hashchange", readFragment);
addEventListener("resize", () => [showTimeline(), showFlame(), showWaitingFlame()]);
matchMedia("(prefers-color-scheme: dark)").onchange = showTimeline;
