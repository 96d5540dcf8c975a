/** Ranks and lanes for the nodes outside repeated blocks. */

import { Graph, layout } from "@dagrejs/dagre";
import { append } from "../data/model";
import type { Link } from "./visible";

/** The nodes of one rank, each with its lane. */
export type Rank = { id: number; lane: number }[];

/** dagre slows down steeply with size, and recurses, so it gets a long stretch piece by piece. */
const PIECE = 60;
const LANE = 10;

export function ranks(ids: number[], links: Link[]): Rank[] {
  const result: Rank[] = [];
  for (let at = 0; at < ids.length; at += PIECE) result.push(...piece(ids.slice(at, at + PIECE), links));
  return result;
}

function piece(ids: number[], links: Link[]): Rank[] {
  const edges = backbone(ids, links);
  if (edges.length === ids.length - 1 && edges.every(([source, target]) => target === source + 1)) {
    return ids.map((id) => [{ id, lane: 0 }]);
  }
  const graph = new Graph().setGraph({ rankdir: "LR", nodesep: LANE, ranksep: LANE, edgesep: LANE / 2 });
  for (const at of ids.keys()) graph.setNode(String(at), { width: 0, height: 0 });
  for (const [source, target] of edges) graph.setEdge(String(source), String(target), {});
  layout(graph);
  const byX = new Map<number, Rank>();
  for (const [at, id] of ids.entries()) {
    const { x, y } = graph.node(String(at));
    append(byX, x, { id, lane: y / LANE });
  }
  return [...byX].sort(([a], [b]) => a - b).map(([, rank]) => rank);
}

/** The edges among `ids`, by position, less the skips: these become arcs, and must not bend the chain. */
function backbone(ids: number[], links: Link[]): Link[] {
  const position = new Map(ids.map((id, at) => [id, at]));
  const feeds = ids.map((): number[] => []);
  const feeding = new Set<number>();
  for (const link of links) {
    const [source, target] = link.map((id) => position.get(id) ?? -1);
    if (source < 0 || target <= source) continue;
    feeds[target].push(source);
    feeding.add(source);
  }
  const edges: Link[] = [];
  const upstream = ids.map(() => new Set<number>());
  feeds.forEach((sources, target) => {
    // A node with no known flow simply follows the one before it.
    if (target && !sources.length && !feeding.has(target)) sources.push(target - 1);
    for (const source of sources.sort((a, b) => b - a)) {
      if (upstream[target].has(source)) continue;
      edges.push([source, target]);
      for (const above of [source, ...upstream[source]]) upstream[target].add(above);
    }
  });
  return edges;
}
