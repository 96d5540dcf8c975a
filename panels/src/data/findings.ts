/** Ties findings to nodes and steps. */

import { ancestors, type Model } from "./model";
import type { Finding } from "./wire";

/** The calls of the named module, or of the closest module around it that the graph has. */
export function nodesNamed(model: Model, name: string): number[] {
  for (let parts = name.split("."); name && parts.length; parts = parts.slice(0, -1)) {
    const calls = model.calls.get(parts.join("."));
    if (calls) return calls;
  }
  return [];
}

/** Where to look for a finding; -1 if it is about the whole model. */
export function culprit(model: Model, finding: Finding): number {
  return nodesNamed(model, finding.name)[0] ?? -1;
}

/** Warnings and errors, most important first. Only these get an alarm colour. */
export function alarms(model: Model): Finding[] {
  return model.findings.filter((finding) => finding.severity !== "info");
}

/** The finding that the verdict names. */
export function worst(model: Model): Finding | undefined {
  return alarms(model).find((finding) => finding.cause === null);
}

/** The first frame that shows a finding. */
export function frameOf(model: Model, finding: Finding): number {
  const frame = model.frames.steps.findIndex((step) => step >= finding.step);
  return frame < 0 ? model.frames.steps.length - 1 : frame;
}

export function isActive(model: Model, finding: Finding, frame: number): boolean {
  const first = frameOf(model, finding);
  const over = finding.resolved && model.frames.steps[frame] > finding.last_step;
  return frame === first || (frame > first && !over);
}

/** For each node, the findings whose culprit is that node or lies inside it. */
export function findingsWithin(model: Model): Finding[][] {
  const lists = model.nodes.map((): Finding[] => []);
  for (const finding of model.findings) {
    const calls = finding.name ? nodesNamed(model, finding.name) : (model.calls.get("") ?? []);
    for (const id of new Set(calls.flatMap((call) => [call, ...ancestors(model, call)])))
      lists[id].push(finding);
  }
  return lists;
}

/** The findings that blame or affect a node, or something inside it. */
export function findingsAbout(model: Model, id: number): Finding[] {
  const { kind, name } = model.nodes[id];
  if (kind !== "module") return [];
  const inside = (other: string) => !name || other === name || other.startsWith(`${name}.`);
  return model.findings.filter((finding) => inside(finding.name) || finding.affected.some(inside));
}
