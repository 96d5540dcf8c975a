/** What changes from step to step: the bars, their ghosts, and the colours that findings give. */

import { Group } from "three";
import { matches } from "../data/model";
import { clamp } from "../data/scale";
import type { Tile } from "../layout/layout";
import type { Panel, State } from "../state";
import { familyColour, mix, type Rgb, ramp, rgb, SIDES, type Side } from "../theme";
import { Instances, SHAPES } from "./instances";
import type { Mark } from "./marks";
import { at, type Stage } from "./stage";

/** The least value on the scale still gets a bar that shows beyond its tile. */
const STUB = 0.1;
/** Bars use this part of a ramp. Its ends are too close to the page and to the ink. */
export const barShade = (share: number) => 0.24 + share * 0.7;

/** Negative for a bar that points down. */
export function barLength(stage: Stage, state: State, side: Side, share: number): number {
  return (side === "up" ? 1 : -1) * stage.reach * state.barHeight * (STUB + (1 - STUB) * share);
}

/** How far a tile's bar reaches at the current step; 0 if it has none. */
export function barEnd({ fields, state }: Panel, stage: Stage, tile: Tile, side: Side): number {
  const value = fields[side].values[tile.id][state.frame];
  return state[side] && value > 0 ? barLength(stage, state, side, fields[side].scale.share(value)) : 0;
}

/** How much of each bar a replay has drawn so far, from 0 to 1. */
export type Growth = (id: number, side: Side) => number;

export class Bars extends Group {
  private readonly boxes = new Instances(SHAPES.box);
  private readonly diamonds = new Instances(SHAPES.diamond);
  private readonly rings = new Instances(SHAPES.ring);
  private readonly halos = new Instances(SHAPES.halo);

  constructor() {
    super();
    this.add(this.boxes, this.diamonds, this.rings, this.halos);
  }

  draw(panel: Panel, stage: Stage, marks: Mark[], growth: Growth): void {
    for (const instances of [this.boxes, this.diamonds, this.rings, this.halos]) instances.empty();
    const { model, layout, fields, theme, state } = panel;
    const [page, ink, ghost] = [theme.page, theme.ink, theme.ghost].map(rgb);
    const ramps = { up: ramp(theme.ramps.up), down: ramp(theme.ramps.down) };
    const [blamed, touched] = alarmColours(panel, marks);
    const ghosts = state.ghostFrame !== null || panel.baseline !== null;
    const width = stage.barWidth * (ghosts ? 0.66 : 1);
    const found = searchHits(panel);

    for (const tile of layout.tiles.values()) {
      const faded = (colour: Rgb) => (!found || found.has(tile.id) ? colour : mix(colour, page, 0.85));
      const node = model.nodes[tile.id];
      const own = node.kind === "op" ? rgb(theme.muted) : mix(rgb(familyColour(node)), page, 0.25);
      this.drawTile(panel, stage, tile, faded(blamed.get(tile) ?? touched.get(tile) ?? own));
      const alarm = blamed.get(tile);
      if (alarm) this.drawHalo(stage, tile, alarm, 1);
      if (tile.id === layout.standIn[state.selected]) this.drawHalo(stage, tile, rgb(theme.accent), 1.25);

      for (const side of SIDES) {
        const grown = state[side] ? growth(tile.id, side) : 0;
        if (!grown) continue;
        const { values, baseline, scale } = fields[side];
        const bar = (value: number | undefined, shift: number, colour?: Rgb) => {
          if (!(value !== undefined && value >= 0)) return;
          const share = scale.share(value);
          const plain = value === Infinity ? ink : ramps[side](barShade(share));
          const length = barLength(stage, state, side, share) * grown;
          // A share of zero is the healthy case, and needs no mark.
          if (value === 0 && fields[side].channel.scale) return;
          this.drawBar(
            stage,
            tile,
            value,
            length,
            shift,
            width,
            faded(colour ?? (value ? plain : rgb(theme[side]))),
          );
        };
        bar(values[tile.id][state.frame], ghosts ? -width / 2 : 0, alarm);
        if (state.ghostFrame !== null) bar(values[tile.id][state.ghostFrame], width / 2, ghost);
        else if (baseline) bar(baseline[tile.id][state.frame], width / 2, ghost);
      }
    }
  }

  private drawTile({ model, layout, detail }: Panel, stage: Stage, tile: Tile, colour: Rgb): void {
    const { kind, ran } = model.nodes[tile.id];
    const centre = at(stage, tile);
    const width = Math.min(stage.barWidth * (stage.flat ? 1.2 : 1.5), stage.columnPitch * 0.88);
    const depth = stage.flat ? Math.min(stage.rowPitch * 0.1, 8) : width;
    const thickness = stage.flat ? 4 : Math.max(stage.barWidth * 0.1, 1);
    if (kind === "op") {
      const size = Math.min(stage.barWidth * 0.8, 13);
      this.diamonds.put(centre, size, size * 0.6, size, colour);
    } else if (!ran) {
      this.halos.put(centre, width * 0.8, 1, stage.flat ? depth * 2 : depth * 0.8, colour);
    } else {
      // A collapsed group looks like a stack of tiles.
      const stacked = detail.collapsed.has(tile.id) && !layout.open.has(tile.id) && !stage.flat;
      if (stacked)
        this.boxes.put(at(stage, tile, -thickness * 2), width * 1.15, thickness, depth * 1.15, colour);
      this.boxes.put(centre, width, thickness, depth, colour);
    }
  }

  /** A non-finite tensor is a full-length needle with a diamond head, and an all-zero one a ring. */
  private drawBar(
    stage: Stage,
    tile: Tile,
    value: number,
    length: number,
    shift: number,
    width: number,
    colour: Rgb,
  ) {
    const place = (height: number) => {
      const point = at(stage, tile, height);
      return point.setX(point.x + shift);
    };
    const head = clamp(width * 1.15, 5, 18);
    if (value === 0) {
      this.rings.put(place(Math.sign(length) * head * (stage.flat ? 0.7 : 1)), head, head, head, colour);
      return;
    }
    const broken = value === Infinity;
    if (broken) this.diamonds.put(place(length), head, head * 1.3, head, colour);
    const side = broken ? clamp(width * 0.16, 1, 2.5) : width;
    if (stage.flat) this.boxes.put(place(length / 2), side, 1, Math.abs(length), colour);
    else this.boxes.put(place(length / 2), side, Math.abs(length), side, colour);
  }

  private drawHalo(stage: Stage, tile: Tile, colour: Rgb, scale: number): void {
    const size = Math.max(stage.barWidth * (stage.flat ? 1.5 : 2.9), 16) * scale;
    this.halos.put(at(stage, tile).setY(stage.flat ? 4 : 0.5), size, 1, size, colour);
  }
}

/** The colours of the culprits, and of the tiles that are only affected. The worst finding wins. */
function alarmColours({ theme }: Panel, marks: Mark[]): Map<Tile, Rgb>[] {
  const [blamed, touched] = [new Map<Tile, Rgb>(), new Map<Tile, Rgb>()];
  for (const { finding, culprit, affected } of marks.toReversed()) {
    const colour = rgb(finding.severity === "error" ? theme.error : theme.warning);
    if (culprit) (finding.cause === null ? blamed : touched).set(culprit, colour);
    for (const tile of affected) touched.set(tile, colour);
  }
  return [blamed, touched];
}

/** The tiles that the search matches; null when there is no search. */
function searchHits({ model, layout, state }: Panel): Set<number> | null {
  if (!state.query.trim()) return null;
  return new Set(layout.standIn.filter((_, id) => matches(model.nodes[id], state.query)));
}
