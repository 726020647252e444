// Reads the front end's workflows and graphs, subgraphs included.
import { app } from "../../scripts/app.js";

export function getOpenWorkflows() {
  return app.extensionManager.workflow.openWorkflows;
}

export function getActiveWorkflow() {
  return app.extensionManager.workflow.activeWorkflow;
}

/** Front end 1.62 keeps a graph for each workflow. Older ones have only the active workflow's. */
export function getRootGraph(workflow) {
  if ("graph" in workflow) return workflow.graph;
  return workflow === getActiveWorkflow() ? app.graph : null;
}

export function isCopywardNode(node) {
  return Boolean(node.comfyClass?.startsWith("Copyward"));
}

/**
 * Yield `{ node, ancestors, executionId }` for each node, once for each instance of its subgraph.
 *
 * `ancestors` are the subgraph nodes that contain it, outermost first. `executionId` is its id on
 * the server: their ids and its own, joined by colons.
 */
export function* walkNodes(graph, ancestors = []) {
  for (const node of graph.nodes) {
    const path = [...ancestors, node];
    yield { node, ancestors, executionId: path.map(({ id }) => id).join(":") };
    if (node.isSubgraphNode?.()) yield* walkNodes(node.subgraph, path);
  }
}

/** Return, by execution id, a string that changes when the user edits that node. */
export function getSignatures(graph) {
  const entries = [...walkNodes(graph)].map(({ node, executionId }) => {
    const values = (node.widgets ?? []).filter(isUserValue).map(({ value }) => value);
    // A subgraph node overrides `getInputLink` to return links inside its subgraph.
    const { getInputLink } = LGraphNode.prototype;
    const linkIds = node.inputs.flatMap((_, index) => getInputLink.call(node, index)?.id ?? []);
    return [executionId, JSON.stringify([node.mode, values, linkIds])];
  });
  return Object.fromEntries(entries);
}

// `control_after_generate` changes a seed, or any widget linked to it, after every submission.
function isUserValue(widget) {
  const isSerialized = widget.serialize !== false && widget.options?.serialize !== false;
  const isAutomatic = widget.linkedWidgets?.length || ["seed", "noise_seed"].includes(widget.name);
  return isSerialized && !isAutomatic && typeof widget.value !== "object";
}
