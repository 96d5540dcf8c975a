/** Which tiles a finding colours. */

import { alarms, isActive, nodesNamed } from "../data/findings";
import { subtree } from "../data/model";
import type { Finding } from "../data/wire";
import { type Tile, tileOf } from "../layout/layout";
import type { Panel } from "../state";

export interface Mark {
  finding: Finding;
  culprit: Tile | undefined;
  affected: Set<Tile>;
}

/** Most important first. A collapsed group takes the marks of everything inside it. */
export function marks({ model, layout }: Panel): Mark[] {
  const tiles = (ids: number[]) => ids.flatMap((id) => tileOf(model, layout, id) ?? []);
  return alarms(model).map((finding) => {
    const calls = nodesNamed(model, finding.name);
    const inside = calls.flatMap((id) => subtree(model, id));
    const affected = finding.affected.flatMap((name) => nodesNamed(model, name));
    return { finding, culprit: tiles(calls)[0], affected: new Set(tiles([...inside, ...affected])) };
  });
}

export function activeMarks({ model, state }: Panel, all: Mark[]): Mark[] {
  return all.filter(({ finding }) => isActive(model, finding, state.frame));
}
