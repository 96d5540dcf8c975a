/** Decides which nodes get a tile, and carries the data flow past those that do not. */

import { isGroup, type Model } from "../data/model";

export interface Detail {
  collapsed: ReadonlySet<number>;
  ops: boolean;
  rolled: boolean;
}

export interface Visible {
  /** The nodes that are drawn whole, in the order in which they start. */
  leaves: number[];
  /** The groups whose insides are drawn. */
  open: Set<number>;
  /** For each node, the leaf or open group that stands for it; -1 for a hidden op, or an idle layer with no weights. */
  standIn: number[];
}

export type Link = [source: number, target: number];

/** Behind hidden additions, a layer reads from every layer before it. The latest ones tell the story. */
const MAX_FEEDS = 8;

export function visible(model: Model, { collapsed, ops, rolled }: Detail): Visible {
  const result: Visible = { leaves: [], open: new Set(), standIn: [] };
  const { leaves, open, standIn } = result;
  model.nodes.forEach((node, id) => {
    if (rolled && node.repeatOf >= 0) standIn[id] = standIn[node.repeatOf] ?? -1;
    else if (node.parent >= 0 && !open.has(node.parent)) standIn[id] = standIn[node.parent];
    else if (
      node.kind === "op"
        ? !ops
        : !node.ran && !node.totalParameters && node.parent >= 0 && model.nodes[node.parent].ran
    )
      standIn[id] = -1;
    else {
      standIn[id] = id;
      const hasInside = isGroup(model, id) || (node.parent < 0 && ops && model.children[id].length > 0);
      if (hasInside && !collapsed.has(id)) open.add(id);
      else leaves.push(id);
    }
  });
  return result;
}

/** `blockOf` gives the open block around a node, or -1. What leaves a block passes through its output. */
export function links(model: Model, { open, standIn }: Visible, blockOf: number[]): Link[] {
  const found = new Map<number, Link>();
  const link = (source: number, target: number) => {
    if (source !== target) found.set(source * model.nodes.length + target, [source, target]);
  };
  const carried: number[][] = [];
  const place = (id: number) => blockOf[standIn[id]] ?? blockOf[id];
  model.nodes.forEach((_, id) => {
    const sources = new Set<number>();
    for (const feed of model.feeds[id]) {
      const block = place(feed);
      const leaving = block >= 0 && block !== place(id);
      for (const source of carried[feed] ?? []) {
        if (leaving) link(source, block);
        sources.add(leaving ? block : source);
      }
    }
    const latest = [...sources].sort((a, b) => a - b).slice(-MAX_FEEDS);
    const hidden = standIn[id] < 0 || open.has(standIn[id]);
    if (!hidden) for (const source of latest) link(source, standIn[id]);
    carried[id] = hidden ? latest : [standIn[id]];
  });
  return [...found.values()];
}
