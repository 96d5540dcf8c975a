/** Places a model on a grid: columns from left to right, wrapped into bands like lines of text. */

import type { Model } from "../data/model";
import { ranks } from "./layered";
import { type Block, type Stretch, stretches, type Terrain } from "./terrain";
import { type Detail, type Link, links, visible } from "./visible";

export interface Size {
  width: number;
  height: number;
}

export interface Point {
  x: number;
  row: number;
}

export interface Tile extends Point {
  id: number;
  column: Column;
}

export interface Column {
  index: number;
  x: number;
  band: number;
  /** The rows that it spans. */
  top: number;
  bottom: number;
  /** Set for the columns of a terrain. */
  block?: Block;
  tiles: Tile[];
}

export interface Layout {
  columns: Column[];
  /** By node, in the order of flow. */
  tiles: Map<number, Tile>;
  links: Link[];
  rowTitles: (Point & { text: string })[];
  /** The last row of each band. */
  bandEnds: number[];
  standIn: number[];
  open: Set<number>;
}

/** A column before wrapping. Its rows count from its own top. */
interface Draft {
  width: number;
  depth: number;
  cells: { id: number; row: number }[];
  block?: Block;
  terrain?: Terrain;
  rows?: number[];
}

/** In pixels: what a column and a row need in order to read well. */
const COMFORT = { block: 11, loose: 54, row: 55 };
/** In pixels: the room for all the row titles of a terrain, and for the last one alone. */
const TITLES = { all: 110, last: 62 };
/** A view lower than this has no room for row titles. */
export const TINY = 150;
const OP_ROW = 0.45;
/** Between two bands lie the bars of both, and the labels of the first. */
const BAND_GAP = { rows: 1.15, pixels: 32 };

export function layOut(model: Model, blocks: Map<number, string>, detail: Detail, frame: Size): Layout {
  const shown = visible(model, detail);
  const parts = stretches(model, shown, blocks);
  const drawn = new Set(parts.flatMap((part) => ("blocks" in part ? part.blocks.map(({ id }) => id) : [])));
  const blockOf: number[] = [];
  model.nodes.forEach((node, id) => {
    blockOf[id] = drawn.has(id) ? id : (blockOf[node.parent] ?? -1);
  });
  const flow = links(model, shown, blockOf);
  const bands = wrap(drafts(model, parts, flow, frame), frame);
  return { ...place(bands, frame), links: flow, standIn: shown.standIn, open: shown.open };
}

/** The tile that shows a node: its own, that of a collapsed group around it, or its last one's inside it. */
export function tileOf(model: Model, layout: Layout, id: number): Tile | undefined {
  let shown: number | undefined = layout.standIn[id];
  while (shown !== undefined && shown >= 0 && !layout.tiles.has(shown)) {
    const inside: number[] = model.children[shown].filter((child) => layout.standIn[child] === child);
    shown = inside.findLast((child) => model.nodes[child].ran) ?? inside[0];
  }
  return layout.tiles.get(shown ?? -1);
}

function drafts(model: Model, parts: Stretch[], flow: Link[], frame: Size): Draft[] {
  const blockCount = parts.reduce((sum, part) => sum + ("blocks" in part ? part.blocks.length : 0), 0);
  // Loose nodes carry their own labels, so beside many narrow blocks they get more room.
  const looseWidth = Math.min(Math.max(blockCount / 18, 1), 2.5);
  // Beside a deep terrain rows are low, and a lane needs room for its label too.
  const laneRows = parts.some((part) => "blocks" in part && part.rows.length > 3) ? 1.9 : 1;
  return parts.flatMap((part): Draft[] => {
    if ("blocks" in part) return terrainDrafts(model, part);
    // A tiny view has no height to spare for lanes.
    const all = frame.height < TINY ? part.loose.map((id) => [{ id, lane: 0 }]) : ranks(part.loose, flow);
    const lanes = all.flatMap((rank) => rank.map(({ lane }) => lane));
    const [first, last] = [lanes.reduce((a, b) => Math.min(a, b)), lanes.reduce((a, b) => Math.max(a, b))];
    return all.map((rank) => ({
      width: looseWidth * (rank.some(({ id }) => model.nodes[id].kind === "module") ? 1 : 0.75),
      depth: (last - first) * laneRows,
      cells: rank.map(({ id, lane }) => ({ id, row: (lane - first) * laneRows })),
    }));
  });
}

function terrainDrafts(model: Model, terrain: Terrain): Draft[] {
  const heights = terrain.rows.map(({ id }) => (model.nodes[id].kind === "op" ? OP_ROW : 1));
  const rows = [0];
  for (let at = 1; at < heights.length; at++) rows[at] = rows[at - 1] + (heights[at - 1] + heights[at]) / 2;
  const rowOf = new Map(terrain.rows.map(({ key }, at) => [key, rows[at]]));
  return terrain.blocks.map((block) => {
    const cells = block.cells.map(({ id, key }) => ({ id, row: rowOf.get(key) ?? 0 }));
    return { width: 1, depth: rows[rows.length - 1], cells, block, terrain, rows };
  });
}

/** The fewest bands in which the columns read about as well as they can in this frame. */
function wrap(columns: Draft[], frame: Size): Draft[][] {
  const total = sum(columns.map((column) => column.width));
  const wanted = sum(
    columns.map((column) => (column.block ? COMFORT.block : Math.min(COMFORT.loose, frame.width / 13))),
  );
  let best = { bands: [] as Draft[][], comfort: 0 };
  for (let count = 1; count <= Math.min(columns.length, 40); count++) {
    const bands = Array.from({ length: count }, (): Draft[] => []);
    let x = 0;
    for (const column of columns) {
      bands[Math.floor(((x + column.width / 2) / total) * count)].push(column);
      x += column.width;
    }
    const comfort =
      Math.min((frame.width * count) / wanted, 1) * Math.min(rowPixels(bands, frame) / COMFORT.row, 1);
    if (comfort > best.comfort * 1.2) best = { bands: bands.filter((band) => band.length), comfort };
  }
  return best.bands;
}

function rowPixels(bands: Draft[][], frame: Size): number {
  const rows = sum(bands.map((band) => Math.max(0, ...band.map(({ depth }) => depth)) + BAND_GAP.rows));
  return Math.max(frame.height - bands.length * BAND_GAP.pixels, 1) / rows;
}

function place(bands: Draft[][], frame: Size): Pick<Layout, "columns" | "tiles" | "rowTitles" | "bandEnds"> {
  const columns: Column[] = [];
  const rowTitles: Layout["rowTitles"] = [];
  const bandEnds: number[] = [];
  const gap = BAND_GAP.rows + Math.min(BAND_GAP.pixels / rowPixels(bands, frame), 3);
  bands.forEach((drafts, band) => {
    const bandTop = band ? bandEnds[band - 1] + gap : 0;
    const columnsPerPixel = sum(drafts.map(({ width }) => width)) / (frame.width * 0.8);
    const deepest = Math.max(...drafts.map(({ depth }) => depth));
    let [x, end, flowRow] = [0, bandTop, drafts.some(({ block }) => block) ? 0 : deepest / 2];
    drafts.forEach(({ width, depth, cells, block, terrain, rows }, at) => {
      if (terrain && at > 0 && !drafts[at - 1].terrain) x += drafts[at - 1].width * 0.4;
      const top = bandTop + (terrain ? 0 : Math.max(flowRow - depth / 2, 0));
      const column: Column = {
        index: columns.length,
        x: x + width / 2,
        band,
        top,
        bottom: top + depth,
        block,
        tiles: [],
      };
      column.tiles = cells.map(({ id, row }) => ({ id, x: column.x, row: top + row, column }));
      columns.push(column);
      end = Math.max(end, column.bottom);
      x += width;
      if (!terrain || !rows || drafts[at + 1]?.terrain === terrain) return;

      // A terrain ends. What follows goes on just below its last row, which leaves the side to the titles.
      flowRow = depth + Math.min(depth / 12, 0.6);
      const next = drafts.findIndex((draft, index) => index > at && draft.terrain);
      if (!depth || frame.height < TINY || (next >= 0 && titles(drafts[next].terrain) === titles(terrain)))
        return;
      rowTitles.push(
        ...terrain.rows.map(({ title }, index) => ({ text: title, x: column.x, row: top + rows[index] })),
      );
      const loose = sum(drafts.slice(at + 1, next).map((draft) => draft.width));
      x += Math.max(
        next < 0 ? 0 : TITLES.all * columnsPerPixel - loose,
        TITLES.last * columnsPerPixel - 1,
        0,
      );
    });
    bandEnds.push(end);
  });
  const tiles = new Map(columns.flatMap((column) => column.tiles.map((tile) => [tile.id, tile] as const)));
  return { columns, tiles, rowTitles, bandEnds };
}

const titles = (terrain?: Terrain) => terrain?.rows.map(({ title }) => title).join("\n");
const sum = (values: number[]) => values.reduce((a, b) => a + b, 0);
