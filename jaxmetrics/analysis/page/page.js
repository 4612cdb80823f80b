"use strict";
// Draws the panels from the page's data, and responds to the reader.

const data = JSON.parse(document.getElementById("data").textContent);
const all = (selector, parent = document) => [...parent.querySelectorAll(selector)];
const plots = all(".plot");
const rows = all("#runs tbody tr"); // in the order of the runs' numbers
const legend = all("nav [data-group]");

const FEW_POINTS = 20; // so few are marked, and a single one would not show otherwise
const REACH = 10; // pixels, within which the pointer is on a point
const SIGNED = ["#053061", "#6bacd1", "#f7f7f7", "#e48066", "#67001f"].map((colour, at) => [at / 4, colour]);

const hiddenGroups = new Set();
const xRanges = new Map(); // by the x axis' name, so that all panels with that axis zoom together
const yRanges = new Map(); // by plot, if the reader has chosen one
const loneLayers = new Map(); // by plot, if the search names one of its layers
let pickedRun = null;

const nameOf = (run) => rows[run].querySelector("button").textContent;
const xLabelOf = (plot) => plot.nextElementSibling.textContent;

// What a panel shows

function unpack(text, Numbers = Float64Array) {
  const chars = atob(text);
  const bytes = new Uint8Array(chars.length);
  for (let at = 0; at < chars.length; at++) bytes[at] = chars.charCodeAt(at);
  return Array.from(new Numbers(bytes.buffer));
}

function unpackGrid(grid) {
  const [edges, starts, ends] = grid.x.map((each) => unpack(each));
  const cells = unpack(grid.values, Float32Array);
  const values = grid.rows.map((_, row) => cells.slice(row * starts.length, (row + 1) * starts.length));
  return { ...grid, edges, starts, ends, values };
}

function unpackCurves({ group, band, opacity, seeds }) {
  const [x, y, low, high] = (band ?? []).map((each) => unpack(each));
  const unpackSeed = ([run, ...arrays]) => {
    const [x, y, beyondX, beyondY] = arrays.map((each) => unpack(each));
    return { run, x, y, beyond: { x: beyondX, y: beyondY } };
  };
  const label = legend[group].querySelector("span").textContent;
  return { group, label, opacity, band: band && { x, y, low, high }, seeds: seeds.map(unpackSeed) };
}

function curveOfLayer({ run, starts, ends, values }, layer) {
  const seed = { run, x: starts, ends, y: values[layer], beyond: { x: [], y: [] } };
  return { group: Number(rows[run].dataset.group), label: nameOf(run), seeds: [seed] };
}

// Either the curves of the groups that are not hidden, or one run's grid.
function contentsOf(plot) {
  const { curves, grids, layers } = data.panels[plots.indexOf(plot)];
  const isShown = ({ group }) => !hiddenGroups.has(group);
  if (loneLayers.has(plot)) {
    return { curves: grids.map((grid) => curveOfLayer(unpackGrid(grid), loneLayers.get(plot))).filter(isShown) };
  }
  const shown = grids.find(({ run }) => run === pickedRun) ?? grids[0];
  if (shown) return { grid: { ...unpackGrid(shown), isLayers: layers.length > 0 } };
  return { curves: curves.filter(isShown).map(unpackCurves) };
}

// Drawing

// plotly gives the range of a log axis in powers of ten.
const onAxis = (name, value) => (data.log.includes(name) ? Math.log10(value) : value);

function line({ x, y }, color, width, dash = "solid") {
  const mode = x.length <= FEW_POINTS ? "lines+markers" : "lines";
  return { x, y, mode, line: { color, width, dash }, marker: { color, size: 5 } };
}

function joined(lists) {
  const points = lists.flatMap((list) => [...list, [null, null]]);
  return { x: points.map(([x]) => x), y: points.map(([, y]) => y) };
}

// A band is one polygon for each stretch in which it can be drawn.
function shade({ x, low, high }, colour) {
  const floor = data.log.includes("y") ? 1e-38 : -Infinity;
  const stretches = [[]];
  x.forEach((each, at) => {
    if (Number.isFinite(onAxis("x", each) + onAxis("y", high[at]))) stretches.at(-1).push(at);
    else if (stretches.at(-1).length) stretches.push([]);
  });
  const outlines = stretches.map((stretch) => [
    ...stretch.map((at) => [x[at], high[at]]),
    ...stretch.map((at) => [x[at], Math.max(low[at], floor)]).reverse(),
  ]);
  return { ...joined(outlines), mode: "none", fill: "toself", fillcolor: `${colour}2b` };
}

// All of a group's seeds are one trace with gaps, since plotly's time grows with the traces.
function faintSeeds(seeds, color, opacity) {
  const points = seeds.map(({ x, y }) => x.map((each, at) => [each, y[at]]));
  const mode = seeds.some(({ x }) => x.length === 1) ? "lines+markers" : "lines";
  return { ...joined(points), mode, line: { color, width: 0.8 }, marker: { color, size: 4 }, opacity: opacity + 0.08 };
}

// A value that is too large to draw is a triangle on the panel's edge, on a second y axis from 0 to 1.
function triangles({ x, y }, color) {
  const marker = { color, size: 8, symbol: y.map((each) => (each > 0 ? "triangle-up" : "triangle-down")) };
  return { x, y: y.map((each) => Number(each > 0)), yaxis: "y2", mode: "markers", marker, cliponaxis: false };
}

function curveTraces(shown) {
  const [behind, middle, inFront] = [[], [], []];
  for (const { group, band, seeds, opacity } of shown) {
    const colour = data.colours[group];
    if (band) behind.push(shade(band, colour), faintSeeds(seeds, colour, opacity));
    middle.push(band ? line(band, colour, 2.2) : line(seeds[0], colour, 1.8));
    for (const seed of seeds) {
      if (seed.beyond.x.length) inFront.push(triangles(seed.beyond, colour));
      if (seed.run === pickedRun) inFront.push(line(seed, "#000", 2, "dot"));
    }
  }
  // plotly reuses a trace's elements for the next one with its uid, which must be of the same kind.
  const depths = [behind, middle, inFront];
  return depths.flatMap((traces, depth) => traces.map((trace, at) => ({ ...trace, uid: `${depth}-${at}` })));
}

function gridTrace({ edges, values, scale: { low, high, is_log: isLog } }) {
  const level = (value) => (isLog ? Math.log10 : Number)(Math.min(Math.max(value, low), high));
  const colorbar = { thickness: 9, outlinewidth: 0, xpad: 6, ypad: 0, nticks: 6, exponentformat: "e" };
  if (isLog) {
    const decades = Math.floor(level(high)) - Math.floor(level(low)) + 1;
    const powers = Array.from({ length: decades }, (_, at) => 10 ** (Math.floor(level(low)) + at));
    const ticks = decades > 3 ? powers : powers.flatMap((power) => [power, 3 * power]);
    const kept = ticks.filter((_, at) => at % Math.ceil(ticks.length / 6) === 0);
    Object.assign(colorbar, { tickvals: kept.map(Math.log10), ticktext: kept.map((each) => numberText(each)) });
  }
  const colours = { colorscale: low < 0 ? SIGNED : "Viridis", zmin: level(low), zmax: level(high), colorbar };
  return { type: "heatmap", x: edges, z: values.map((row) => row.map(level)), ...colours };
}

function axis(name, range) {
  const scale = data.log.includes(name)
    ? { type: "log", nticks: 5, minorloglabels: "complete" }
    : { type: "linear", nticks: 7 };
  const look = { gridcolor: "#eef0f4", linecolor: "#cfd5dd", zeroline: false, automargin: true };
  return { ...scale, ...look, range: range && [...range], autorange: !range };
}

// The y axis fits the seeds' visible points. It leaves out the bands, which are wide with few seeds.
function fittingRange(curves, [left, right] = [-Infinity, Infinity]) {
  let [low, high] = [Infinity, -Infinity];
  for (const { x, y } of curves.flatMap(({ seeds }) => seeds)) {
    const places = x.map((each) => onAxis("x", each));
    let [first, last] = [places.findIndex((at) => at >= left), places.findLastIndex((at) => at <= right)];
    if (first < 0 || last < 0) continue;
    if (first >= last) [first, last] = [Math.max(first - 1, 0), last + 1]; // the lines into the view
    for (const height of y.slice(first, last + 1).map((each) => onAxis("y", each)).filter(Number.isFinite)) {
      [low, high] = [Math.min(low, height), Math.max(high, height)];
    }
  }
  return low < high ? [low - 0.06 * (high - low), high + 0.06 * (high - low)] : undefined;
}

function rowAxis({ rows: labels, isLayers }, range) {
  const marked = [...labels.keys()].filter((row) => row % Math.ceil(labels.length / 8) === 0);
  // A histogram's bin, such as "1 to 2", is marked at its lower edge.
  const tickvals = marked.map((row) => row - 0.5 * labels[row].includes(" to "));
  const ticktext = marked.map((row) => labels[row].split(" to ")[0]);
  const title = { text: isLayers ? "layer" : "", standoff: 4, font: { size: 12 } };
  return { ...axis("y", range), type: "linear", showgrid: false, tickvals, ticktext, title };
}

function draw(plot) {
  const isNew = !plot.contents;
  const { curves, grid } = (plot.contents = contentsOf(plot));
  const xRange = xRanges.get(xLabelOf(plot));
  const yaxis = grid ? rowAxis(grid, yRanges.get(plot)) : axis("y", yRanges.get(plot) ?? fittingRange(curves, xRange));
  const layout = {
    width: plot.clientWidth,
    height: plot.clientHeight,
    margin: { l: 8, r: 8, t: 12, b: 8 },
    font: { family: getComputedStyle(document.body).fontFamily, size: 11, color: "#5d6877" },
    plot_bgcolor: grid ? "lightgrey" : "white",
    showlegend: false,
    xaxis: { ...axis("x", xRange), exponentformat: "SI", showgrid: !grid },
    yaxis: { ...yaxis, exponentformat: "e", minexponent: 5 },
    yaxis2: { overlaying: "y", range: [0, 1], visible: false, fixedrange: true },
    hovermode: false, // plotly's own box is cut off at the panel's edge, and knows no single seed
    // On a touch screen a drag must scroll the page, until the reader presses the zoom button.
    dragmode: plot.layout?.dragmode ?? (matchMedia("(pointer: coarse)").matches ? false : "zoom"),
  };
  const buttons = [["zoom2d", "pan2d", "autoScale2d"]];
  const config = { displaylogo: false, showTips: false, doubleClick: "autosize", modeBarButtons: buttons };
  Plotly.react(plot, grid ? [gridTrace(grid)] : curveTraces(curves), layout, config);
  if (isNew) plot.on("plotly_relayout", (changes) => zoom(plot, changes));
  nameRun(plot.parentElement, grid?.run);
  outdated.delete(plot);
}

function nameRun(figure, run) {
  figure.querySelector(".run").textContent = run !== undefined && rows.length > 1 ? `in ${nameOf(run)}` : "";
}

function zoom(plot, changes) {
  const [x, y] = ["xaxis", "yaxis"].map((name) => Object.keys(changes).some((key) => key.startsWith(name)));
  const chosen = ({ autorange, range }) => (autorange ? undefined : [...range]);
  if (!x && !y) return;
  if (x) {
    xRanges.set(xLabelOf(plot), chosen(plot.layout.xaxis));
    yRanges.clear();
  }
  if (y) yRanges.set(plot, chosen(plot.layout.yaxis));
  setTimeout(redraw); // once plotly has finished with the gesture
}

// There may be thousands of panels, so each is drawn only once it is near the screen.
const outdated = new Set(plots);
const near = new Set();
const isVisible = (plot) => !plot.parentElement.hidden;

// A full panel takes a moment, so the browser gets a turn after each, to paint and to take clicks.
function drawNearPanels() {
  const next = plots.find((plot) => near.has(plot) && outdated.has(plot) && isVisible(plot));
  if (!next) return;
  draw(next);
  setTimeout(drawNearPanels);
}

function redraw() {
  plots.forEach((plot) => outdated.add(plot));
  drawNearPanels();
}

const nearing = new IntersectionObserver(
  (changes) => {
    for (const { target, isIntersecting } of changes) near[isIntersecting ? "add" : "delete"](target);
    drawNearPanels();
  },
  { rootMargin: "30% 0px" },
);
const resizing = new ResizeObserver((changes) => {
  for (const { target } of changes) if (target.layout?.width !== target.clientWidth) outdated.add(target);
  setTimeout(drawNearPanels);
});
for (const plot of plots) [nearing, resizing].forEach((observer) => observer.observe(plot));

// The hover box

const box = document.getElementById("hover");

function numberText(value, digits = 5) {
  const size = Math.abs(value);
  if (!Number.isFinite(value)) return Number.isNaN(value) ? "no value" : `${value < 0 ? "-" : ""}infinite`;
  if (size && (size < 1e-4 || size >= 1e15)) return Number(value.toPrecision(digits)).toExponential();
  return value.toLocaleString("en", size >= 1e4 ? { maximumFractionDigits: 0 } : { maximumSignificantDigits: digits });
}

const spanText = (from, to = from) => (from === to ? numberText(from) : `${numberText(from)} to ${numberText(to)}`);
const least = (items, cost) => items.reduce((best, each) => (cost(each) < cost(best) ? each : best), items[0]);

// Functions from a plot's values to pixels on the screen.
function pixelsOf(plot) {
  const area = plot.querySelector(".nsewdrag").getBoundingClientRect();
  const share = (value, [from, to]) => (value - from) / (to - from);
  const { xaxis, yaxis } = plot.layout;
  return {
    area,
    x: (value) => area.left + area.width * share(onAxis("x", value), xaxis.range),
    y: (value) => area.bottom - area.height * share(plot.contents.grid ? value : onAxis("y", value), yaxis.range),
  };
}

function readGrid({ rows: labels, edges, starts, ends, values, isLayers }, pixels, pointer) {
  const column = edges.findLastIndex((edge) => !(pixels.x(edge) > pointer.x));
  const row = least([...labels.keys()], (each) => Math.abs(pixels.y(each) - pointer.y));
  if (!(column in starts)) return {};
  const value = values[row][column];
  const shown = isLayers || Number.isNaN(value) ? numberText(value) : `${numberText(100 * value, 3)}%`;
  return { where: spanText(starts[column], ends[column]), lines: [[`${isLayers ? "layer " : ""}${labels[row]}`, shown]] };
}

// Each group's value at the step under the pointer, after that of the seed under it, if there is one.
function readCurves(curves, pixels, pointer) {
  const across = ({ x }) => Math.abs(pixels.x(x) - pointer.x);
  const pointsOf = ({ x, y, ends, run }, isBeyond) => x.map((_, at) => ({ x: x[at], y: y[at], end: ends?.[at], run, isBeyond }));
  const seeds = curves.flatMap((each) => each.seeds);
  const points = seeds
    .flatMap((seed) => [...pointsOf(seed), ...pointsOf({ ...seed.beyond, run: seed.run }, true)])
    .filter((point) => Number.isFinite(across(point)) && !Number.isNaN(point.y));
  const distance = (point) => {
    const y = point.isBeyond ? pixels.area[point.y > 0 ? "top" : "bottom"] : pixels.y(point.y);
    return Number.isNaN(y) ? Infinity : Math.hypot(across(point), y - pointer.y);
  };
  const hit = least(points.filter((point) => across(point) <= REACH && distance(point) <= REACH), distance);
  const anchor = hit ?? least(points, across);
  if (!anchor) return {};

  const spans = ({ x }) => x[0] <= anchor.x && anchor.x <= x.at(-1);
  const nearestIn = ({ x }) => least([...x.keys()], (at) => Math.abs(x[at] - anchor.x));
  const elsewhere = (x) => (x === anchor.x ? "" : ` at ${numberText(x)}`);
  const valueOf = (curve, at = nearestIn(curve)) => [numberText(curve.y[at]), elsewhere(curve.x[at])];
  const lines = [];
  const isGroup = (seed) => curves.some((each) => !each.band && each.seeds[0] === seed);
  for (const seed of seeds.filter(({ run }) => run === hit?.run || run === pickedRun)) {
    if (seed.run === hit?.run && (hit.isBeyond || !isGroup(seed))) lines.unshift([nameOf(seed.run), numberText(hit.y)]);
    else if (spans(seed) && !isGroup(seed)) lines.push([nameOf(seed.run), ...valueOf(seed)]);
  }
  for (const { group, label, band, seeds: own } of curves) {
    const going = own.filter(spans);
    const at = band && spans(band) ? nearestIn(band) : undefined;
    if (Number.isFinite(band?.y[at])) {
      const interval = ` [${numberText(band.low[at], 4)}, ${numberText(band.high[at], 4)}]`;
      lines.push([label, numberText(band.y[at]), interval + elsewhere(band.x[at]), group]);
    } else if (band && going.length) {
      const values = going.map((seed) => seed.y[nearestIn(seed)]);
      const count = ` in ${going.length} of ${own.length} seeds`;
      lines.push([label, spanText(Math.min(...values), Math.max(...values)), count, group]);
    } else if (going.length) {
      lines.push([label, ...valueOf(going[0]), group]);
    }
  }
  return { where: spanText(anchor.x, anchor.end), lines, run: hit?.run };
}

function read(plot, { clientX: x, clientY: y }) {
  if (!plot.contents) return {};
  const [pixels, { curves, grid }] = [pixelsOf(plot), plot.contents];
  const { left, right, top, bottom } = pixels.area;
  if (x < left - REACH || x > right + REACH || y < top - REACH || y > bottom + REACH) return {};
  return grid ? readGrid(grid, pixels, { x, y }) : readCurves(curves, pixels, { x, y });
}

// Texts are only ever appended as text, so that no name can become markup.
function element(tag, ...children) {
  const made = document.createElement(tag);
  made.append(...children);
  return made;
}

function hover(plot, event) {
  const { where, lines = [] } = read(plot, event);
  box.hidden = !lines.length;
  const paragraphs = lines.map(([label, value, remark = "", group]) => {
    const swatch = group === undefined ? "" : legend[group].querySelector("i").cloneNode();
    return element("p", swatch, `${label}: `, element("b", value), remark);
  });
  box.replaceChildren(element("p", `${xLabelOf(plot)} ${where}`), element("div", ...paragraphs));
  // Groups that do not fit under each other go in columns, and the last ones may still have to go.
  const { clientWidth: width, clientHeight: height } = document.documentElement;
  box.lastChild.style.columnCount = Math.min(Math.ceil((18 * lines.length) / (height - 60)), width >> 8) || 1;
  const more = box.appendChild(element("p"));
  for (let dropped = 1; box.offsetHeight > height - 8 && paragraphs.length > 1; dropped++) {
    paragraphs.pop().remove();
    more.textContent = `and ${dropped} more groups`;
  }
  const beside = (at, size, room) => Math.max(4, at + 14 + size <= room - 4 ? at + 14 : at - 14 - size);
  box.style.left = `${beside(event.clientX, box.offsetWidth, width)}px`;
  box.style.top = `${beside(event.clientY, box.offsetHeight, height)}px`;
}

// plotly keeps clicks and taps to itself, so one is told by the pointer's going up where it went down.
let press = null;
for (const plot of plots) {
  plot.addEventListener("pointermove", (event) => hover(plot, event));
  plot.addEventListener("pointerleave", (event) => (box.hidden ||= event.pointerType === "mouse"));
  plot.addEventListener("pointerdown", (event) => (press = event.button ? null : { plot, event }));
}
addEventListener("pointerup", (event) => {
  const isClick = press && Math.hypot(event.clientX - press.event.clientX, event.clientY - press.event.clientY) < 5;
  box.hidden = true;
  if (isClick) {
    hover(press.plot, event);
    const { run } = read(press.plot, event);
    if (run !== undefined && rows.length > 1) pick(run);
  }
  press = null;
});
addEventListener("scroll", () => (box.hidden = true));

// The search box, the picked run and the legend

// A number matches only in whole, so that `h/3` does not find `h/30`.
function expressionOf(word) {
  const literal = word.replace(/[^\w*]/g, "\\$&").replace(/\*+/g, ".*");
  return new RegExp(literal.replace(/^\d/, "(?<!\\d)$&").replace(/\d$/, "$&(?!\\d)"), "i");
}

const figures = all("figure").map((figure) => {
  const title = figure.querySelector("figcaption span");
  return { figure, title, key: title.textContent, isShownAtFirst: !figure.hidden };
});

document.querySelector("nav input").addEventListener("input", ({ target }) => {
  const words = target.value.split(/\s+/).filter(Boolean).map(expressionOf);
  const fits = (key) => words.every((word) => word.test(key));
  loneLayers.clear();
  yRanges.clear();
  figures.forEach(({ figure, title, key, isShownAtFirst }, number) => {
    const layers = data.panels[number]?.layers ?? [];
    const fitting = fits(key) ? [] : layers.filter(fits);
    if (fitting.length === 1) loneLayers.set(plots[number], layers.indexOf(fitting[0]));
    title.textContent = fitting.length === 1 ? fitting[0] : key;
    figure.hidden = words.length ? !fits(key) && !fitting.length : !isShownAtFirst;
  });
  const isEmpty = figures.every(({ figure }) => figure.hidden);
  document.getElementById("found").textContent = isEmpty ? "No key has that in it." : "";
  redraw();
});

// Picking a run again lets it go.
function pick(run) {
  pickedRun = pickedRun === run ? null : run;
  rows.forEach((row, at) => row.querySelector("button").setAttribute("aria-pressed", at === pickedRun));
  const label = document.getElementById("picked");
  label.hidden = pickedRun === null;
  label.textContent = label.hidden ? "" : nameOf(pickedRun);
  for (const { figure } of figures.slice(plots.length)) {
    const tables = all("[data-run]", figure);
    const shown = tables.find(({ dataset }) => dataset.run === String(pickedRun)) ?? tables[0];
    tables.forEach((table) => (table.hidden = table !== shown));
    nameRun(figure, shown.dataset.run);
  }
  redraw();
}

pick(null);
if (rows.length > 1) rows.forEach((row, run) => row.addEventListener("click", () => pick(run)));
document.getElementById("picked").addEventListener("click", () => pick(null));
addEventListener("keydown", ({ key }) => key === "Escape" && pick(null));

const nav = document.querySelector("nav");
new ResizeObserver(() => nav.classList.toggle("long", nav.offsetHeight > innerHeight / 5)).observe(nav);

legend.forEach((button, group) => {
  button.addEventListener("click", () => {
    const isShown = hiddenGroups.delete(group);
    if (!isShown) hiddenGroups.add(group);
    button.setAttribute("aria-pressed", isShown);
    for (const row of rows.filter((each) => each.dataset.group === button.dataset.group)) {
      row.classList.toggle("hidden", !isShown);
    }
    redraw();
  });
});

// The table

const scroller = document.querySelector(".scroller");
const allRuns = document.getElementById("all-runs");
allRuns.hidden = scroller.scrollHeight <= scroller.clientHeight;
allRuns.addEventListener("click", () => {
  const isExpanded = allRuns.getAttribute("aria-expanded") === "false";
  allRuns.setAttribute("aria-expanded", isExpanded);
  allRuns.textContent = isExpanded ? "Show fewer" : "Show all runs";
});

// Numbers come before texts, and empty cells last, whichever way a column is sorted.
function compareCells(a, b, direction) {
  const rank = (cell) => ("number" in cell.dataset ? 0 : ["", "-"].includes(cell.textContent) ? 2 : 1);
  if (rank(a) !== rank(b)) return rank(a) - rank(b);
  if (rank(a) > 0) return direction * a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  return direction * (Number(a.dataset.number) - Number(b.dataset.number) || 0);
}

// A click sorts upward, a second downward, and a third puts the problems first again.
const headings = [...document.querySelectorAll("#runs thead th")];
headings.forEach((heading, column) => {
  heading.addEventListener("click", () => {
    const order = { null: "ascending", ascending: "descending" }[heading.getAttribute("aria-sort")];
    headings.forEach((each) => each.removeAttribute("aria-sort"));
    const sorted = [...rows];
    if (order) {
      heading.setAttribute("aria-sort", order);
      sorted.sort((a, b) => compareCells(a.cells[column], b.cells[column], order === "ascending" ? 1 : -1));
    }
    document.querySelector("#runs tbody").append(...sorted);
  });
});

// Printing. Paper cannot scroll, so the page takes its width first, and wide tables shrink to fit.

addEventListener("beforeprint", () => {
  document.body.classList.add("printing");
  for (const table of all("table")) table.style.zoom = Math.min(1, table.parentElement.clientWidth / table.scrollWidth || 1);
  plots.filter(isVisible).forEach(draw);
});
addEventListener("afterprint", () => {
  document.body.classList.remove("printing");
  for (const table of all("table")) table.style.zoom = "";
  redraw();
});
