// What does not follow the timeline: hangs, lack of CPU, busy and excused time, and notes.

/** @type {(heading: string, children: HTMLElement[]) => HTMLElement[]} */
const section = (heading, children) => (children.length ? [make("section", "", make("h2", "", heading), ...children)] : []);

/** @type {(places: object[], figures: (place: object) => string) => HTMLElement[]} */
const placeList = (places, figures) => places.slice(0, 20).map((place) => make("p", "name", ...named(place.title, place.place), `  ${figures(place)}`));

function showFindings() {
  showVerdict(report);
  byId("header").append(...paragraphs(report.header));
  const { lack_of_cpu: lack, busy } = report;
  const stuck = report.stuck.flatMap(({ text: [headline, ...rest] }) => [make("p", "own", headline), ...paragraphs(rest, "code")]);
  const starved = lack ? section(lack.text[0], paragraphs(lack.text.slice(1))) : [];
  const leads = lack?.total_ns > (report.causes[0]?.total_ns ?? 0);
  byId("findings-first").append(...section("Stuck when the recording ended", stuck), ...(leads ? starved : []));
  byId("findings-last").append(
    ...(leads ? [] : starved),
    ...(busy ? section(busy.headline, [...placeList(busy.places, (place) => duration(place.total_ns)), make("p", "fix", `Fix: ${busy.advice}`)]) : []),
    ...section("Excused, by allow_blocking or block_in_place", placeList(report.excused_places, (place) => `${duration(place.total_ns)}, longest ${duration(place.max_ns)}`)),
    ...section("The hottest functions", paragraphs(report.hottest.slice(0, 30).map((hot) => `${hot.share.toFixed(1).padStart(5)}% ${hot.function}`), "code")),
    ...section("Notes", paragraphs([...report.notes, ...report.warnings], "code")),
  );
}
