/** Places labels so that none overlaps another. Zooming out leaves room for fewer, and the first ones win. */

import type { Size } from "../layout/layout";

export interface Box extends Size {
  x: number;
  y: number;
}

export interface Wish extends Size {
  /** Top left corners to try, best first. */
  spots: { x: number; y: number }[];
}

const GAP = 5;

export function placeLabels<T extends Wish>(wishes: T[], view: Size): (T & Box)[] {
  const placed: (T & Box)[] = [];
  for (const wish of wishes) {
    const { width, height } = wish;
    const spot = wish.spots.find(
      ({ x, y }) =>
        x >= 0 &&
        y >= 0 &&
        x + width <= view.width &&
        y + height <= view.height &&
        !placed.some((other) => overlap({ x, y, width, height }, other)),
    );
    if (spot) placed.push({ ...wish, ...spot });
  }
  return placed;
}

function overlap(a: Box, b: Box): boolean {
  return (
    a.x < b.x + b.width + GAP && b.x < a.x + a.width + GAP && a.y < b.y + b.height && b.y < a.y + a.height
  );
}
