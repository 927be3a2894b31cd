// Elements and numbers as text. Names only ever become text nodes.

/** @type {(id: string) => HTMLElement} */
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);

/** @type {(tag: string, className?: string, ...children: (Node | string)[]) => HTMLElement} */
function make(tag, className = "", ...children) {
  const element = Object.assign(document.createElement(tag), { className });
  element.append(...children);
  return element;
}

/** Our sentences put code in backticks. @type {(text: string) => (Node | string)[]} */
const withCode = (text) => text.split(/`([^`]+)`/).map((part, index) => (index % 2 ? make("code", "", part) : part));

/** @type {(lines: string[], className?: string) => HTMLElement[]} */
const paragraphs = (lines, className) => lines.map((line) => make("p", className, ...withCode(line)));

/** A function and its line, which wrap between the parts of a path. @type {(title: string, place?: string) => Node[]} */
function named(title, place) {
  const parts = title.split(/(?<=::)/).flatMap((part) => [part, make("wbr")]);
  return [make("span", "title", ...parts), make("span", "dim", place ? `  ${place}` : "")];
}

/** @type {(share: number) => HTMLElement} */
function meter(share) {
  const bar = make("div", "meter");
  bar.style.width = `${share * 100}%`;
  return bar;
}

/** @type {(findings: {alerts: string[], warnings?: string[], header: string[], verdict: ?string}) => void} */
function showVerdict({ alerts, warnings = [], header, verdict }) {
  byId("alerts").append(...paragraphs([...new Set([...alerts, ...warnings])]));
  byId("verdict").append(...withCode(verdict ?? ""));
  byId("header").append(...paragraphs(header));
}
