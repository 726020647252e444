// The widget that shows reports on a node.

const MIN_HEIGHT = 80;
const MAX_CONTENT_HEIGHT = 320; // a longer report scrolls
const WIDGET_MARGINS = 20;

const boxesByNode = new WeakMap();

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children); // strings become text nodes, never markup
  return element;
}

export function loadStylesheet() {
  const href = new URL("report_box.css", import.meta.url).href;
  document.head.append(createElement("link", { rel: "stylesheet", href }));
}

/** Add the widget to a node. Its minimum height fits its text, so a preview cannot clip it. */
export function addReportBox(node) {
  const content = createElement("div", {});
  const element = createElement("div", { className: "copyward-report", tabIndex: 0 }, content);
  element.dataset.captureWheel = "true"; // Nodes 2.0 would zoom instead of scrolling
  let contentHeight = 0;
  const getMinHeight = () => Math.max(MIN_HEIGHT, contentHeight + WIDGET_MARGINS);
  // Not serialized, because the report would be embedded in every saved image's metadata.
  const options = { serialize: false, getMinHeight, getValue: () => "", setValue() {} };
  // Load Artwork and Save Artwork use any extra height for their image preview.
  if (node.comfyClass?.endsWith("Artwork")) options.getMaxHeight = getMinHeight;
  const widget = node.addDOMWidget("report", "copyward-report", element, options);
  widget.serialize = false;
  new ResizeObserver(() => {
    // Hidden, or not sized yet: text wrapped that narrowly would enlarge the node permanently.
    if (content.offsetWidth < node.size[0] / 2) return;
    contentHeight = Math.min(content.offsetHeight, MAX_CONTENT_HEIGHT);
    element.style.setProperty("--content-height", `${contentHeight}px`);
    node.graph?.setDirtyCanvas(true, true);
  }).observe(content);
  boxesByNode.set(node, { widget, content });
}

export function hasReportBox(node) {
  return Boolean(node.widgets?.includes(boxesByNode.get(node)?.widget));
}

/** Show these summaries, each `{ label, level, heading, text, isOutdated }`, on the node. */
export function showSummaries(node, summaries) {
  const box = boxesByNode.get(node);
  const serialized = JSON.stringify(summaries);
  if (box.serialized === serialized) return; // keeps the selection and the scroll position
  box.serialized = serialized;
  box.content.replaceChildren(...summaries.map(createSection));
}

function createSection({ label, level, heading, text, isOutdated }) {
  const section = createElement(
    "section",
    {},
    createElement("small", {}, label ?? ""),
    createElement("strong", {}, heading),
    createElement("p", {}, text),
  );
  section.dataset.level = level;
  section.classList.toggle("outdated", Boolean(isOutdated));
  return section;
}
