/** A run, with the indexes that walking its graph and finding its statistics need. */

import type { Sheet } from "./decode";
import type { Kind, Node, Run } from "./wire";

export interface Model extends Run<Sheet> {
  children: number[][];
  /** The nodes whose results each node reads. */
  feeds: number[][];
  /** The calls of each module. */
  calls: Map<string, number[]>;
  /** A tensor's position among `keys`, or -1. */
  key(name: string, kind: Kind, call?: number): number;
}

export function indexed(run: Run<Sheet>): Model {
  const children = run.nodes.map((): number[] => []);
  const feeds = run.nodes.map((): number[] => []);
  const calls = new Map<string, number[]>();
  run.nodes.forEach((node, id) => {
    children[node.parent]?.push(id);
    if (node.kind === "module") append(calls, node.name, id);
  });
  for (const [source, target] of run.edges) feeds[target].push(source);
  const keys = new Map(
    run.keys.map(([name, kind, call, output], at) => [`${kind} ${call} ${output} ${name}`, at]),
  );
  const key = (name: string, kind: Kind, call = 0) => keys.get(`${kind} ${call} 0 ${name}`) ?? -1;
  return { ...run, children, feeds, calls, key };
}

export function append<K, V>(lists: Map<K, V[]>, key: K, value: V): void {
  const list = lists.get(key);
  if (list) list.push(value);
  else lists.set(key, [value]);
}

/** Innermost first. */
export function ancestors(model: Model, id: number): number[] {
  const found = [];
  for (let above = model.nodes[id].parent; above >= 0; above = model.nodes[above].parent) found.push(above);
  return found;
}

/** The node itself, then everything inside it. */
export function subtree(model: Model, id: number): number[] {
  const found = [id];
  for (const inner of found) for (const child of model.children[inner]) found.push(child);
  return found;
}

/** Whether other layers ran inside it. Attention's uncalled `out_proj` is none, nor is a weight norm. */
export function isGroup({ nodes, children }: Model, id: number): boolean {
  const isLayer = ({ kind, name, ran }: Node) =>
    kind === "module" && ran === nodes[id].ran && !name.endsWith("parametrizations");
  return children[id].some((child) => isLayer(nodes[child]));
}

/** As against token ids, labels and masks. */
export function isFloating(node: Node): boolean {
  return /float|complex/.test(node.outputs[0]?.dtype ?? "");
}

/** Where `source` holds the tensor that flows out of a node of `model`, or its gradient; -1 if nowhere. */
export function outputKey(model: Model, id: number, kind: "activation" | "gradient", source = model): number {
  const node = model.nodes[id];
  if (node.kind === "input") {
    const main = model.nodes.find((other) => other.kind === "input" && isFloating(other));
    return kind === "activation" && node === main ? source.key("", "input") : -1;
  }
  // A container that is never called itself, such as a ModuleList, passes on its last member's output.
  let inner: number | undefined = id;
  while (inner !== undefined && model.nodes[inner].kind === "module") {
    const { name, call, outputs }: Node = model.nodes[inner];
    if (outputs.length || source.key(name, "activation", call) >= 0) return source.key(name, kind, call);
    inner = model.children[inner].findLast((child) => model.nodes[child].ran);
  }
  return -1;
}

export function fullName(node: Node): string {
  const name = node.name || (node.kind === "module" ? node.type || "model" : node.kind);
  return node.call ? `${name} (call ${node.call + 1})` : name;
}

/** The end of a dotted name, as far back as its last word: "h.3", "conv1". */
export function shortName(name: string): string {
  const parts = name.split(".");
  const word = parts.findLastIndex((part) => !/^\d+$/.test(part));
  return parts.slice(Math.max(word, 0)).join(".");
}

export function typeOf(node: Node): string {
  return node.type || node.kind;
}

export function matches(node: Node, query: string): boolean {
  return `${node.name} ${typeOf(node)}`.toLowerCase().includes(query.trim().toLowerCase());
}
