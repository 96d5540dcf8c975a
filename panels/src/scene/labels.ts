/** The text over the scene, most important first: findings, the selection, the ruler, rows, columns, tiles. */

import { clipped } from "../data/format";
import { append, fullName, shortName } from "../data/model";
import { clamp } from "../data/scale";
import type { Column } from "../layout/layout";
import type { Panel } from "../state";
import { SIDES } from "../theme";
import { barLength } from "./bars";
import { callouts } from "./callouts";
import type { Camera } from "./camera";
import { RULER_OFFSET } from "./ground";
import type { Mark } from "./marks";
import { placeLabels } from "./placement";
import { at, rulerFoot, type Stage } from "./stage";
import { type Label, LINE, line, measure, type Text } from "./text";

export function labels(panel: Panel, stage: Stage, camera: Camera, marks: Mark[]): Label[] {
  const wishes = [...callouts(panel, stage, camera, marks)];
  if (panel.state.labels) {
    for (const source of [ruler, rows, columns, tiles, cells]) wishes.push(...source(panel, stage, camera));
  }
  return placeLabels(wishes, stage.size);
}

function* ruler({ layout, fields, state }: Panel, stage: Stage, camera: Camera): Iterable<Text> {
  if (state.frame < 0) return;
  for (const side of SIDES.filter((side) => state[side])) {
    const { ticks } = fields[side].scale;
    const point = (share: number) =>
      camera.project(at(stage, rulerFoot(layout), barLength(stage, state, side, share)).add(RULER_OFFSET));
    const decade = Math.abs(point(ticks[1].share).y - point(ticks[0].share).y);
    const stride = Math.ceil((LINE + 3) / Math.max(decade, 0.01));
    for (let i = ticks.length - 1; i >= 0; i -= stride) {
      const { x, y } = point(ticks[i].share);
      // Beside the plane, a number could belong to either direction.
      if (Math.abs(y - camera.project(at(stage, rulerFoot(layout)).add(RULER_OFFSET)).y) < LINE / 2) continue;
      yield line(ticks[i].text, `tick ${side}`, { x: x - 7, y: y - LINE / 2 }, 1);
    }
  }
}

function* rows({ layout }: Panel, stage: Stage, camera: Camera): Iterable<Text> {
  for (const title of layout.rowTitles) {
    const [end, before] = [title.x, title.x - 1].map((x) => camera.project(at(stage, { x, row: title.row })));
    const text = clipped(title.text, stage.titleLength);
    const x = end.x + stage.barWidth * camera.lens.zoom + 7;
    // If the row runs out of the view, its title slides along it to the edge.
    const slide =
      camera.lens.zoom > 1 && layout.bandEnds.length === 1
        ? Math.max(x + measure(text) + 4 - stage.size.width, 0)
        : 0;
    const y = end.y - (slide && (slide * (end.y - before.y)) / (end.x - before.x));
    yield line(text, slide ? "row pinned" : "row", { x: x - slide, y: y - LINE / 2 }, 0);
  }
}

/** Where whole names do not fit, each column gets its number, and each run of siblings a caption. */
function* columns({ layout, state }: Panel, stage: Stage, camera: Camera): Iterable<Text> {
  const reach = state.down && state.frame >= 0 ? barLength(stage, state, "down", 1) : 0;
  const foot = ({ x, bottom }: Column, drop = 0) => {
    const point = camera.project(at(stage, { x, row: bottom }, reach));
    return { x: point.x, y: point.y + stage.barWidth * camera.lens.zoom * 0.4 + drop };
  };
  const name = (column: Column) => clipped(shortName(column.block?.name ?? ""), 20);
  const runs = new Map<string, Column[]>();
  for (const column of layout.columns) {
    if (column.block) append(runs, `${column.band} ${column.block.name.replace(/\.?\d+$/, "")}`, column);
  }
  const pitch = stage.columnPitch * camera.lens.zoom;
  const roomy = [...runs.values()].flat().every((column) => measure(name(column)) + 6 < pitch);
  for (const run of runs.values()) {
    if (roomy || run.length === 1) {
      yield* run.map((column) => line(name(column), "column", foot(column), 0.5, [0, LINE]));
      continue;
    }
    const numbers = run.map((column) => name(column).match(/\d*$/)?.[0] ?? "");
    const needed = (measure(numbers[numbers.length - 1]) + 9) / pitch;
    const stride = [1, 2, 4, 5, 10, 20, 50].find((step) => step >= needed) ?? 100;
    for (let i = 0; i < run.length; i += stride) yield line(numbers[i], "column", foot(run[i]), 0.5);
    const parent = (run[0].block?.name ?? "").replace(/\.[^.]*$|\d+$/, "");
    const caption = measure(parent) < run.length * pitch ? parent : clipped(shortName(parent), 24);
    const middle = { ...run[0], x: (run[0].x + run[run.length - 1].x) / 2 };
    if (caption) yield line(caption, "caption", foot(middle, LINE + 1), 0.5, [0, 3, 6, 9]);
  }
}

function* tiles(panel: Panel, stage: Stage, camera: Camera): Iterable<Text> {
  const { model, layout, fields, detail, state } = panel;
  const drops = stage.columnPitch * camera.lens.zoom > 22 ? [0, LINE] : [0];
  const loose = [...layout.tiles.values()].filter(({ column }) => !column.block);
  const weighty = (id: number) => Number(model.nodes[id].totalParameters > 0);
  for (const tile of loose.sort((a, b) => weighty(b.id) - weighty(a.id))) {
    const node = model.nodes[tile.id];
    // Below the longest that its bar ever gets, so that the label stays put while the run plays.
    const peak = fields.down.values[tile.id].reduce((most, value) => Math.max(most, value || 0), 0);
    const reach = state.down && peak ? barLength(stage, state, "down", fields.down.scale.share(peak)) : 0;
    const point = camera.project(at(stage, tile, reach));
    point.y += stage.barWidth * camera.lens.zoom * (stage.flat ? 0 : 0.45) + (reach ? 3 : 6);
    const name = node.kind === "module" && node.name ? shortName(node.name) : fullName(node);
    const typed = /^[\d.]+$/.test(name) ? `${name} ${node.type}` : name;
    const calls = detail.rolled
      ? (model.calls.get(node.name) ?? []).filter((id) => layout.standIn[id] === tile.id)
      : [];
    const turn = node.repeatOf >= 0 && node.kind === "module" ? ` #${node.call + 1}` : "";
    const text = clipped(typed, 22) + (calls.length > 1 ? ` ×${calls.length}` : turn);
    // A terrain leans over the space below the tiles that lead into it.
    const wall = layout.columns
      .slice(tile.column.index, tile.column.index + 4)
      .find(({ block, top, bottom }) => block && top <= tile.row && tile.row < bottom - 2);
    if (wall) {
      const edge = camera.project(at(stage, { x: wall.x - 0.5, row: tile.row + 1.5 })).x;
      point.x = clamp(edge - measure(text) / 2, point.x - measure(text) / 2, point.x);
    }
    yield line(text, node.kind === "module" && node.ran ? "tile" : "minor", point, 0.5, drops);
  }
}

/** Close up, the titles of rows and columns are out of view, and there is room to name each tile. */
function* cells({ layout }: Panel, stage: Stage, camera: Camera): Iterable<Text> {
  const pitch = stage.columnPitch * camera.lens.zoom;
  if (camera.lens.zoom < 1.4 || pitch < 110) return;
  for (const { block, tiles } of layout.columns) {
    for (const [i, { title }] of block?.cells.entries() ?? []) {
      const { x, y } = camera.project(at(stage, tiles[i]));
      const gap = stage.barWidth * camera.lens.zoom * 0.9;
      const text = clipped(title, Math.floor((pitch - gap * 1.6) / 5.8));
      yield line(text, "minor", { x: x + gap, y: y - LINE / 2 }, 0);
    }
  }
}
