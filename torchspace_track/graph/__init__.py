"""The structure of a real step.

`builder` receives module calls from capture. `tracer` turns them into the linked `events` of one pass,
together with the ops that `dispatch` reports, or that `compiled` and `script` read from an FX graph.
`assemble` names the events, and merges passes into a `Graph`.

For `trace` and `view`, a `rehearsal` runs one of the `examples` without leaving a mark on the model.
`preview` and `torchview_bridge` draw on that, and `ir` gives a recording as JSON data.
"""
