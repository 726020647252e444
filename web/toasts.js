// Announces refusals, since the node can be off screen, collapsed, or in another workflow.
import { app } from "../../scripts/app.js";
import { hasWithheld, summarizeOutputs } from "./summary.js";

const DURATION_MS = 10_000;
const MAX_DETAIL_LENGTH = 240;

const visibleToasts = new Set();

// A batch of runs with one refused prompt would otherwise fill the page with duplicates.
function showToast(summary, text) {
  const key = summary + text;
  if (visibleToasts.has(key)) return;
  visibleToasts.add(key);
  setTimeout(() => visibleToasts.delete(key), DURATION_MS);
  const detail = text.length > MAX_DETAIL_LENGTH ? `${text.slice(0, MAX_DETAIL_LENGTH)}…` : text;
  app.extensionManager.toast.add({ severity: "warn", summary, detail, life: DURATION_MS });
}

/** Show a toast for each node of the run that withheld something, once. */
export function announceRefusals(run) {
  if (!run.nodes) return;
  run.announcedIds ??= [];
  for (const { displayId, output } of Object.values(run.outputs)) {
    if (!hasWithheld(output) || run.announcedIds.includes(displayId)) continue;
    run.announcedIds.push(displayId);
    const { heading, text } = summarizeOutputs([output]);
    const title = run.nodes[displayId]?.title ?? "Copyward";
    const location = run.workflow ? ` in “${run.workflow.filename}”` : "";
    showToast(`${heading} by ${title}${location}`, text);
  }
}
