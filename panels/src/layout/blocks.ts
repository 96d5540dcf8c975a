/** Finds the repeated blocks of a model: the groups that are drawn as one column each. */

import { ancestors, append, isGroup, type Model } from "../data/model";

const CONTAINERS = new Set(["Sequential", "ModuleList", "ModuleDict"]);
const MIN_LOOKALIKES = 3;
/** Smaller parts, such as conv-norm-relu, do not turn the block around them into a stage. */
const MIN_STAGE_MEMBER_LAYERS = 4;

/** The outermost blocks, each with a likeness that is equal for blocks that should stand side by side. */
export function findBlocks(model: Model): Map<number, string> {
  const { nodes, children } = model;
  const likeness = new Map<number, string>();
  const lookalikes = new Map<string, number[]>();
  nodes.forEach((node, id) => {
    if (node.parent < 0 || !isGroup(model, id)) return;
    const members = CONTAINERS.has(node.type) ? children[id].map((child) => nodes[child].type) : [];
    const like = [node.type, ...new Set(members.filter(Boolean))].join();
    likeness.set(id, like);
    append(lookalikes, like, id);
  });

  const stages = findStages(model, likeness);
  const blocks = new Map<number, string>();
  const inBlock = new Set<number>();
  nodes.forEach((node, id) => {
    const like = likeness.get(id);
    if (blocks.has(node.parent) || inBlock.has(node.parent)) inBlock.add(id);
    else if (like !== undefined && !stages.has(id)) {
      if (node.series >= 0 || (lookalikes.get(like)?.length ?? 0) >= MIN_LOOKALIKES) blocks.set(id, like);
    }
  });
  return blocks;
}

/** A stage, like ResNet's `layer1`, is mostly a chain of blocks. Parallel experts make no stage. */
function findStages(model: Model, likeness: Map<number, string>): Set<number> {
  const { nodes, children } = model;
  const layers = nodes.map(() => 0);
  const chained = nodes.map(() => 0);
  const stages = new Set<number>();
  for (let id = nodes.length - 1; id >= 0; id--) {
    const siblings = new Map<string, number[]>();
    for (const child of children[id]) {
      layers[id] += layers[child];
      chained[id] += chained[child];
      const like = likeness.get(child);
      if (like !== undefined && layers[child] >= MIN_STAGE_MEMBER_LAYERS) append(siblings, like, child);
    }
    for (const members of siblings.values()) {
      if (members.length < 2 || !flowsInto(model, members[0], members[1])) continue;
      for (const member of members) chained[id] += layers[member] - chained[member];
    }
    const wrapper =
      CONTAINERS.has(nodes[id].type) && children[id].length === 1 && likeness.has(children[id][0]);
    if (wrapper || chained[id] > 0.6 * layers[id]) stages.add(id);
    if (nodes[id].kind === "module") layers[id] ||= 1;
  }
  return stages;
}

function flowsInto(model: Model, first: number, second: number): boolean {
  if (!model.edges.length) return true;
  const reached = new Set<number>();
  for (let id = first + 1; id < model.nodes.length; id++) {
    const around = ancestors(model, id);
    const fed = model.feeds[id].some((feed) => reached.has(feed));
    if (around.includes(second) && fed) return true;
    if (id > second && !around.includes(second)) break;
    if (fed || around.includes(first)) reached.add(id);
  }
  return false;
}
