// The flame graph of the chosen polls, callers on top.

const ROW = 21;
const LETTER = 7.25;

/** @typedef {{name: string, kind: string, ns: number, children: Map<string, Branch>}} Branch */

/** The time of each stack. Time without one is under -1. @type {() => Map<number, number>} */
function stackTimes() {
  const times = new Map();
  for (const [, ns, stacks] of chosenPolls().flatMap(chosenShares)) {
    for (const [stack, time] of stacks.length ? stacks : [[-1, ns]]) times.set(stack, (times.get(stack) ?? 0) + time);
  }
  return times;
}

/** Outermost first. Folded, the runtime's frames around the culprit's callers become marks. @type {(stack: number) => {name: string, kind: string}[]} */
function flameFrames(stack) {
  if (stack < 0) return [{ name: "(no stack)", kind: "runtime" }];
  const { frames, culprit } = data.stacks[stack];
  const mark = { name: "⋯ runtime", kind: "runtime" };
  const isHidden = (frame, depth) => state.fold && frame.kind === "runtime" && depth > (culprit ?? 8);
  const shown = frames.map((frame) => data.frames[frame]).map((frame, depth) => (isHidden(frame, depth) ? mark : frame));
  return shown.filter((frame, depth) => frame !== mark || shown[depth - 1] !== mark).reverse();
}

/** @type {(name: string, width: number) => string} */
function keepingEnd(name, width) {
  const room = Math.floor((width - 6) / LETTER);
  return name.length <= room ? name : room < 3 ? "" : `…${name.slice(1 - room)}`;
}

/** @type {(name: string) => boolean} */
const isMatch = (name) => state.search.trim() !== "" && name.toLowerCase().includes(state.search.trim().toLowerCase());

/** @type {() => Branch} */
const newTree = () => ({ name: "all", kind: "runtime", ns: 0, children: new Map() });

/** @type {(root: Branch, frames: {name: string, kind: string}[], ns: number) => void} */
function addToTree(root, frames, ns) {
  let branch = root;
  root.ns += ns;
  for (const { name, kind } of frames) {
    if (!branch.children.has(name)) branch.children.set(name, { name, kind, ns: 0, children: new Map() });
    branch = branch.children.get(name);
    branch.ns += ns;
  }
}

/**
 * Draws the tree with the frame at the path `zoom` at full width, and returns that frame's box.
 * @type {(flame: HTMLElement, root: Branch, zoom: string[], onPick: (path: string[]) => void) => HTMLElement}
 */
function drawFlame(flame, root, zoom, onPick) {
  const boxes = [];
  let [rows, widest] = [0, null];
  /** @type {(branch: Branch, path: string[], left: number, width: number) => void} */
  const place = (branch, path, left, width) => {
    const box = make("button", isMatch(branch.name) ? "match" : branch.kind, keepingEnd(branch.name, width));
    box.title = box.ariaLabel = `${branch.name}: ${duration(branch.ns)}, ${Math.round((branch.ns * 100) / (root.ns || 1))}%`;
    Object.assign(box.style, { left: `${left}px`, width: `${width}px`, top: `${path.length * ROW}px` });
    box.onclick = () => onPick(path);
    boxes.push(box);
    [rows, widest] = [Math.max(rows, path.length + 1), path.length === zoom.length ? box : widest];
    const only = branch.children.get(zoom[path.length]);
    if (only) return place(only, [...path, only.name], left, width);
    for (const child of [...branch.children.values()].sort((a, b) => b.ns - a.ns)) {
      const share = (width * child.ns) / branch.ns;
      if (share >= 2) place(child, [...path, child.name], left, share);
      left += share;
    }
  };
  place(root, [], 0, flame.clientWidth);
  flame.replaceChildren(...boxes);
  flame.style.height = `${rows * ROW}px`;
  return widest;
}

function showFlame() {
  const root = newTree();
  let matched = 0;
  for (const [stack, ns] of stackTimes()) {
    const frames = flameFrames(stack);
    // A frame that is folded away still counts.
    const names = stack < 0 ? frames : data.stacks[stack].frames.map((frame) => data.frames[frame]);
    matched += names.some(({ name }) => isMatch(name)) ? ns : 0;
    addToTree(root, frames, ns);
  }
  const found = matched ? `${duration(matched)} matches, ${Math.round((matched * 100) / root.ns)}% of the time` : "Nothing matches";
  byId("matches").textContent = state.search.trim() ? found : "";
  const hasZoom = state.flame.reduce((branch, name) => branch?.children.get(name), root);
  const hadFocus = byId("flame").contains(document.activeElement);
  const widest = drawFlame(byId("flame"), root, hasZoom ? state.flame : [], (flame) => select({ flame }));
  if (hadFocus) widest.focus();
}
