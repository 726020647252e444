// Shows each Copyward node's report on the node, and on each subgraph node that contains it.
import { api } from "../../scripts/api.js";
import { app } from "../../scripts/app.js";
import {
  getOpenWorkflows,
  getRootGraph,
  getSignatures,
  isCopywardNode,
  walkNodes,
} from "./graph.js";
import { addReportBox, hasReportBox, loadStylesheet, showSummaries } from "./report_box.js";
import { getLatestRuns, trackRuns } from "./runs.js";
import { LEVELS, summarizeNode } from "./summary.js";
import { announceRefusals } from "./toasts.js";

const MIN_NODE_WIDTH = 340;
const RENDER_DELAY_MS = 30;

let renderTimer;

/** Coalesces events, and lets the front end finish loading a graph first. */
function scheduleRender() {
  renderTimer ??= setTimeout(() => {
    renderTimer = undefined;
    getOpenWorkflows().forEach(renderWorkflow);
  }, RENDER_DELAY_MS);
}

function formatPath(nodes) {
  return nodes.map((node) => (isCopywardNode(node) ? node.title : `${node.title} #${node.id}`));
}

function renderWorkflow(workflow) {
  const graph = getRootGraph(workflow);
  if (!graph) return;
  const runs = getLatestRuns(workflow);
  const signatures = runs.current && getSignatures(graph);
  // All instances of a subgraph share its nodes, so a node can have several summaries.
  const summariesByNode = new Map();
  for (const instance of walkNodes(graph)) {
    if (hasReportBox(instance.node) && !summariesByNode.has(instance.node)) {
      summariesByNode.set(instance.node, []);
    }
    if (!isCopywardNode(instance.node)) continue;
    const summary = summarizeNode(runs, instance, signatures);
    const path = [...instance.ancestors, instance.node];
    for (const node of path) {
      const label = formatPath(path.filter((other) => other !== node)).join(" › ");
      const summaries = summariesByNode.get(node) ?? [];
      summariesByNode.set(node, summary ? [...summaries, { ...summary, label }] : summaries);
    }
  }
  for (const [node, summaries] of summariesByNode) {
    if (!hasReportBox(node)) attachReportBox(node);
    summaries.sort((a, b) => LEVELS.indexOf(a.level) - LEVELS.indexOf(b.level));
    showSummaries(node, summaries);
  }
}

function attachReportBox(node) {
  addReportBox(node);
  const height = Math.max(node.size[1], node.computeSize()[1]);
  node.setSize([Math.max(node.size[0], MIN_NODE_WIDTH), height]);
}

const extension = {
  name: "Copyward.Reports",

  nodeCreated(node) {
    if (isCopywardNode(node)) attachReportBox(node);
    scheduleRender();
  },

  afterConfigureGraph: scheduleRender,
  afterLoadGraph: scheduleRender,
  onNodeOutputsUpdated: scheduleRender,

  setup() {
    loadStylesheet();
    api.addEventListener("graphChanged", scheduleRender);
    trackRuns((runs) => {
      runs.forEach(announceRefusals);
      scheduleRender();
    });
  },
};

// ComfyUI may serve this file twice: under the directory name and under the project name.
if (!app.extensions.some(({ name }) => name === extension.name)) app.registerExtension(extension);
