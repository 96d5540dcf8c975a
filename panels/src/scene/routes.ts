/** The path of each link across the plane. */

import { CubicBezierCurve3, Vector3 } from "three";
import { append } from "../data/model";
import type { Layout, Tile } from "../layout/layout";
import { at, type Stage } from "./stage";

export interface Route {
  source: number;
  target: number;
  points: Vector3[];
  /** A skip arcs over what it passes. A crowded link is drawn only while one of its ends is selected. */
  style: "flow" | "return" | "skip" | "crowded";
}

/** A mask or a position code that feeds every block would bury the scene in arcs. */
const MAX_SKIPS_PER_TILE = 4;

export function routes(layout: Layout, stage: Stage): Route[] {
  const result: Route[] = [];
  const skips = new Map<number, Route[]>();
  for (const [source, target] of layout.links) {
    const [from, to] = [layout.tiles.get(source), layout.tiles.get(target)];
    if (!from || !to) continue;
    const route = { source, target, ...path(layout, stage, from, to) };
    result.push(route);
    if (route.style === "skip") for (const end of [source, target]) append(skips, end, route);
  }
  for (const crowd of skips.values()) {
    if (crowd.length > MAX_SKIPS_PER_TILE) for (const route of crowd) route.style = "crowded";
  }
  return result;
}

function path(layout: Layout, stage: Stage, from: Tile, to: Tile): Pick<Route, "points" | "style"> {
  const [start, end] = [at(stage, from), at(stage, to)];
  const bent = (first: Vector3, second: Vector3) =>
    new CubicBezierCurve3(start, first.add(start), second.add(end), end).getPoints(18);
  const along = (x: number) => new Vector3(x, 0, 0);
  const ahead = to.column.index - from.column.index;

  if (ahead === 0) {
    const passes = from.column.tiles.some(({ row }) => row > from.row && row < to.row);
    if (!passes && to.row > from.row) return { points: [start, end], style: "flow" };
    const bow = stage.columnPitch * 0.45;
    return { points: bent(along(bow), along(bow)), style: "return" };
  }
  if (ahead === 1 && to.column.band !== from.column.band) {
    const row = layout.bandEnds[from.column.band] + 0.75;
    const [east, west] = [from.x + 0.5, to.x - 0.5];
    const corners = [
      { x: east, row: from.row },
      { x: east, row },
      { x: west, row },
      { x: west, row: to.row },
    ];
    return { points: [start, ...corners.map((corner) => at(stage, corner)), end], style: "return" };
  }
  if (ahead === 1 && to.column.block) {
    // Up the gutter between two blocks, as the residual stream runs, with a branch to each reader.
    const gutter = [from, to].map(({ row }) => at(stage, { x: to.x - 0.5, row }));
    return { points: [start, ...gutter, end], style: from.column.block ? "return" : "flow" };
  }
  if (ahead === 1) {
    const half = (end.x - start.x) / 2;
    return { points: bent(along(half), along(-half)), style: "flow" };
  }
  const rise = Math.min(start.distanceTo(end) * 0.3, stage.reach * 1.3);
  const bow = () => at(stage, { x: 0, row: 0 }, ahead > 0 ? rise : -rise);
  const lean = (end.x - start.x) / 5;
  return { points: bent(bow().add(along(lean)), bow().add(along(-lean))), style: "skip" };
}
