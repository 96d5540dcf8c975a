import { count, number, percent } from "../data/format";
import type { Model } from "../data/model";

type Row = [title: string, column: string, format: (value: number) => string];

const EVERY_FRAME: Row[] = [
  ["RMS", "rms", number],
  ["max |x|", "peak", number],
  ["dead units", "dead_frac", percent],
  ["NaN", "nan", count],
  ["Inf", "inf", count],
];
const DETAILS: Row[] = [
  ["mean", "mean", number],
  ["std", "std", number],
  ["min", "min", number],
  ["max", "max", number],
  ["zeros", "zero_frac", percent],
  ["saturated", "saturated_frac", percent],
  ["elements", "numel", count],
];

/** A column for each tensor. In a long run the details exist on fewer steps, and then say which they are of. */
export function Statistics({
  model,
  frame,
  tensors,
}: {
  model: Model;
  frame: number;
  tensors: [title: string, key: number][];
}) {
  const present = tensors.filter(([, key]) => model.frames.value("nan", key, frame) >= 0);
  if (!present.length) return frame < 0 ? null : <p class="aside">Not measured at this step.</p>;
  const step = model.frames.steps[frame];
  const detailed = model.details.nearest(step);
  const same = model.details.steps[detailed] === step;
  const rows = (list: Row[], sheet: Model["frames"], at: number) =>
    list.map(([title, column, format]) => {
      const values = present.map(([, key]) => sheet.value(column, key, at));
      const telling = values.some((value) =>
        column === "nan" || column === "inf" ? value > 0 : !Number.isNaN(value),
      );
      if (!telling || (column === "peak" && same)) return null;
      return (
        <tr key={column}>
          <th>{title}</th>
          {values.map((value, index) => (
            <td key={index}>{format(value)}</td>
          ))}
        </tr>
      );
    });
  return (
    <table class="statistics">
      <tbody>
        <tr>
          <th>step {count(step)}</th>
          {present.map(([title]) => (
            <th key={title} class={title.includes("grad") ? "down" : "up"}>
              {title}
            </th>
          ))}
        </tr>
        {rows(EVERY_FRAME, model.frames, frame)}
        {!same && (
          <tr class="divider">
            <th colSpan={present.length + 1}>at step {count(model.details.steps[detailed])}</th>
          </tr>
        )}
        {rows(DETAILS, model.details, detailed)}
      </tbody>
    </table>
  );
}
