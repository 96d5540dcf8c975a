import { useMemo } from "preact/hooks";
import { CHANNELS } from "../data/channels";
import { findingsAbout } from "../data/findings";
import { count, duration, percent, shape } from "../data/format";
import { fullName, type Model, outputKey, typeOf } from "../data/model";
import type { Tensor } from "../data/wire";
import type { Panel } from "../state";
import { Curve } from "./Curve";
import { Facts } from "./controls";
import { Card } from "./Findings";
import { Histogram } from "./Histogram";
import { Statistics } from "./Statistics";

const CURVES = [
  [CHANNELS.activation, "up"],
  [CHANNELS.gradient, "down"],
  [CHANNELS.weightGrad, "down"],
  [CHANNELS.update, "up"],
  [CHANNELS.dead, "up"],
] as const;

export function Inspector({ panel }: { panel: Panel }) {
  const id = panel.state.selected;
  return id < 0 ? (
    <p class="empty">Click a layer to inspect it.</p>
  ) : (
    <Layer key={id} panel={panel} id={id} />
  );
}

function Layer({ panel, id }: { panel: Panel; id: number }) {
  const { model, state } = panel;
  const node = model.nodes[id];
  const findings = useMemo(() => findingsAbout(model, id), [model, id]);
  const outputs = (["activation", "gradient"] as const).map((kind): [string, number] => [
    kind,
    outputKey(model, id, kind),
  ]);
  const local = (name: string) =>
    node.name && name.startsWith(`${node.name}.`) ? name.slice(node.name.length + 1) : name;
  const weights = node.parameters.map(([name]): [string, number] => [local(name), model.key(name, "weight")]);
  return (
    <div class="scroll">
      <h1>{fullName(node)}</h1>
      <p class="aside">
        {typeOf(node)}
        {!node.ran && " · never ran"}
      </p>
      {findings.slice(0, 3).map((finding) => (
        <Card key={finding.id} panel={panel} finding={finding} unfolded={false} />
      ))}
      {CURVES.map(([channel, side]) => (
        <Curve key={channel.title} panel={panel} id={id} channel={channel} side={side} />
      ))}
      <Histogram panel={panel} tensors={[...outputs, ...weights].filter(([, key]) => key >= 0)} />
      {outputs[0][1] >= 0 && <Statistics model={model} frame={state.frame} tensors={outputs} />}
      <h2>Structure</h2>
      <Facts
        facts={[
          ["inputs", node.inputs.map(describe).join("\n")],
          ["outputs", node.outputs.map(describe).join("\n")],
          ["parameters", node.totalParameters ? count(node.totalParameters) : ""],
          ["forward time", timing(model, id, state.frame)],
          ["source", node.source],
          ["also named", node.aliases.join("\n")],
          ["runs", node.ops.join(", ")],
        ]}
      />
      {node.attributes.length > 0 && <h2>Attributes</h2>}
      <Facts facts={node.attributes} />
      {node.parameters.map(([name, sizes]) => (
        <section key={name}>
          <h2>
            {local(name)} · {shape(sizes)}
          </h2>
          <Statistics
            model={model}
            frame={state.frame}
            tensors={[
              ["value", model.key(name, "weight")],
              ["gradient", model.key(name, "weight_grad")],
              ["update", model.key(name, "update")],
            ]}
          />
        </section>
      ))}
    </div>
  );
}

function describe(tensor: Tensor): string {
  return `${shape(tensor.shape)} ${tensor.dtype}, ${count(tensor.bytes)} B`;
}

function timing(model: Model, id: number, frame: number): string {
  const seconds = CHANNELS.time.read(model, id, model)(frame);
  const share = seconds / model.frames.value("seconds", model.key("", "activation"), frame);
  return seconds >= 0 ? duration(seconds) + (share >= 0 ? `, ${percent(share)} of the model` : "") : "";
}
