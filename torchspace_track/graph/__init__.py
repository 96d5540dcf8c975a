"""The structure of a real step.

`builder` receives module calls from capture. `tracer` turns them, and the ops that `dispatch` reports,
into the linked `events` of one pass. `assemble` names the events, and merges passes into a `Graph`.
"""
