/** Splits the flow into stretches: terrains of repeated blocks, and the loose nodes between them. */

import { append, type Model, shortName, typeOf } from "../data/model";
import type { Visible } from "./visible";

interface Cell {
  id: number;
  /** Cells with one key share a row. */
  key: string;
  title: string;
}

export interface Block {
  /** The module that the column stands for; -1 for a motif in a flat chain. */
  id: number;
  name: string;
  cells: Cell[];
}

export interface Terrain {
  blocks: Block[];
  rows: Cell[];
}

export type Stretch = Terrain | { loose: number[] };

/** So many nodes between two like blocks, such as a pooling or a `cat`, join the second as rows. */
const MAX_BETWEEN = 3;
const MOTIF = { longest: 16, repeats: 4, nodes: 14 };

export function stretches(model: Model, shown: Visible, likeness: Map<number, string>): Stretch[] {
  const members = new Map<number, number[]>();
  const blockAround: number[] = [];
  model.nodes.forEach((node, id) => {
    blockAround[id] = likeness.has(id) ? id : blockAround[node.parent];
  });
  for (const id of shown.leaves) append(members, blockAround[id] ?? id, id);

  const result: Stretch[] = [];
  const units = [...members.keys()];
  let loose: number[] = [];
  for (let at = 0; at < units.length; at++) {
    const run = likeRun(units, at, likeness);
    if (run.length < 2 || !run.some((index) => shown.open.has(units[index]))) {
      loose.push(...(members.get(units[at]) ?? []));
      continue;
    }
    const blocks = run.map((index, i) =>
      block(
        model,
        units[index],
        units.slice(i ? run[i - 1] + 1 : index, index),
        members.get(units[index]) ?? [],
      ),
    );
    result.push(...withMotifs(model, loose), terrain(model, blocks));
    loose = [];
    at = run[run.length - 1];
  }
  return [...result, ...withMotifs(model, loose)];
}

/** The positions of the like blocks that follow each other from `start` on. */
function likeRun(units: number[], start: number, likeness: Map<number, string>): number[] {
  const like = likeness.get(units[start]);
  const run = like === undefined ? [] : [start];
  for (let at = start + 1; at < units.length && at - run[run.length - 1] <= MAX_BETWEEN + 1; at++) {
    if (likeness.get(units[at]) === like) run.push(at);
    else if (likeness.has(units[at])) break;
  }
  return run;
}

function block(model: Model, id: number, before: number[], inside: number[]): Block {
  const { name, call } = model.nodes[id];
  const seen = new Map<string, number>();
  const cell = (member: number, title: string, place: string): Cell => {
    seen.set(place, (seen.get(place) ?? 0) + 1);
    return { id: member, title, key: `${place} ${seen.get(place)}` };
  };
  const leading = (member: number) => {
    const title = model.nodes[member].type || model.nodes[member].name;
    return cell(member, title, `before ${title}`);
  };
  const inner = (member: number) => {
    const node = model.nodes[member];
    const path = node.name.startsWith(`${name}.`) ? node.name.slice(name.length + 1) : node.name;
    const title = /^[\d.]+$/.test(path) ? `${path} ${node.type}` : path;
    return cell(member, title, node.kind === "op" ? `${model.nodes[node.parent].type} ${title}` : title);
  };
  const cells = [...before.map(leading), ...inside.filter((member) => member !== id).map(inner)];
  return {
    id,
    name: call ? `${name}.call.${call + 1}` : name,
    cells: [...cells, cell(id, "output", "")],
  };
}

/** A block may lack a row, or bring a new one, which then goes in before the next row that it shares. */
function terrain(model: Model, blocks: Block[]): Terrain {
  const rows: Cell[] = [];
  for (const withIdle of [false, true]) {
    for (const { cells } of blocks) {
      let next = rows.length;
      for (const cell of cells.toReversed()) {
        const known = rows.findIndex((row) => row.key === cell.key);
        if (known >= 0) next = known;
        else if (withIdle || model.nodes[cell.id].ran) rows.splice(next, 0, cell);
      }
    }
  }
  return { blocks, rows };
}

/** A flat chain such as Linear, ReLU, Linear, ReLU... has no block modules, but repeats all the same. */
function withMotifs(model: Model, ids: number[]): Stretch[] {
  const types = ids.map((id) => model.nodes[id].type || model.nodes[id].name);
  const result: Stretch[] = [];
  let done = 0;
  for (let at = 0; at < ids.length; at++) {
    const [period, repeats] = motifAt(types, at);
    if (!period) continue;
    const blocks = Array.from({ length: repeats }, (_, i) =>
      motif(model, ids.slice(at + i * period, at + (i + 1) * period)),
    );
    result.push({ loose: ids.slice(done, at) }, terrain(model, blocks));
    done = at + period * repeats;
    at = done - 1;
  }
  result.push({ loose: ids.slice(done) });
  return result.filter((stretch) => "blocks" in stretch || stretch.loose.length);
}

function motifAt(types: string[], start: number): [period: number, repeats: number] {
  for (let period = 2; period <= MOTIF.longest; period++) {
    if (new Set(types.slice(start, start + period)).size < 2) continue;
    let end = start + period;
    while (end < types.length && types[end] === types[end - period]) end++;
    const repeats = Math.floor((end - start) / period);
    if (repeats >= MOTIF.repeats && repeats * period >= MOTIF.nodes) return [period, repeats];
  }
  return [0, 0];
}

function motif(model: Model, ids: number[]): Block {
  const nodes = ids.map((id) => model.nodes[id]);
  const first = nodes.find((node) => node.kind === "module") ?? nodes[0];
  const looped = model.calls.get(first.name)?.length !== 1;
  const title = (at: number) => (looped || !nodes[at].type ? shortName(nodes[at].name) : typeOf(nodes[at]));
  const cells = ids.map((id, at) => ({ id, key: String(at), title: title(at) }));
  return { id: -1, name: looped ? `call.${first.call + 1}` : first.name, cells };
}
