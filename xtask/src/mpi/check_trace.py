"""Reads a trace of `traced.c` with Perfetto's published schema, and compares it with the job's own counts.

Usage: check_trace.py TRACE JOB_OUTPUT
"""

import importlib
import re
import sys
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any

STEPS = 12


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        sys.exit(f"{what}: found {found!r}, wanted {wanted!r}")


def main(trace_path: str, output_path: str) -> None:
    schema = importlib.import_module("perfetto.protos.perfetto.trace.perfetto_trace_pb2")
    trace = schema.Trace.FromString(Path(trace_path).read_bytes())
    size = trace.ByteSize()
    trace.DiscardUnknownFields()
    expect("bytes that the schema knows", trace.ByteSize(), size)

    rank_of_pid: dict[int, int] = {}
    rank_of_track: dict[int, int] = {}
    default_tracks: dict[int, int] = {}
    interned: dict[tuple[int, str, int], str] = {}
    counters: dict[int, str] = {}
    events: dict[str, list[Any]] = defaultdict(list)
    depths: Counter[int] = Counter()
    for packet in trace.packet:
        sequence, track, event = packet.trusted_packet_sequence_id, packet.track_descriptor, packet.track_event
        if track.HasField("process"):
            rank_of_pid[track.process.pid] = int(track.process.process_name.split()[1].rstrip(":"))
        if pid := track.process.pid or track.thread.pid:
            rank_of_track[track.uuid] = rank_of_pid[pid]
        elif track.parent_uuid:
            rank_of_track[track.uuid] = rank_of_track[track.parent_uuid]
        if track.HasField("counter"):
            counters[track.uuid] = track.name
        for table in ("event_names", "debug_annotation_names"):
            interned.update({(sequence, table, it.iid): it.name for it in getattr(packet.interned_data, table)})
        if packet.HasField("trace_packet_defaults"):
            default_tracks[sequence] = packet.trace_packet_defaults.track_event_defaults.track_uuid
        if packet.HasField("track_event"):
            uuid = event.track_uuid or default_tracks[sequence]
            depths[uuid] += {event.TYPE_SLICE_BEGIN: 1, event.TYPE_SLICE_END: -1}.get(event.type, 0)
            name = counters.get(uuid) or event.name or interned.get((sequence, "event_names", event.name_iid), "")
            values = {
                interned[sequence, "debug_annotation_names", it.name_iid]: it.uint_value
                for it in event.debug_annotations
            }
            events[name].append((rank_of_track[uuid], packet.timestamp, event, values))
    expect("ranks", sorted(rank_of_pid.values()), [0, 1, 2, 3])
    expect("slices left open", set(depths.values()), {0})

    output = Path(output_path).read_text()
    sent = {
        (int(source), int(to)): [int(count), int(size)]
        for source, to, count, size in re.findall(r"counted sent (\d+) (\d+) ([1-9]\d*) (\d+)", output)
    }
    received = {int(rank): int(count) for rank, count in re.findall(r"counted received (\d+) (\d+)", output)}
    expect("pairs that the job counted", len(sent), 12)
    expect("sends", len(events["sent"]), sum(count for count, _ in sent.values()))
    expect("receives", Counter(rank for rank, *_ in events["received"]), received)

    starts = {event.flow_ids[0]: (rank, at, values) for rank, at, event, values in events["sent"]}
    arrows: dict[tuple[int, int], list[int]] = defaultdict(lambda: [0, 0])
    for to, at, event, values in events["received"]:
        source, sent_at, sent_values = starts.pop(event.terminating_flow_ids[0])
        expect("an arrow points forward", sent_at <= at, True)
        expect("an arrow's length", values["bytes"], sent_values["bytes"])
        arrows[source, to][0] += 1
        arrows[source, to][1] += values["bytes"]
    expect("arrows", arrows, sent)

    for name, each in [("step", STEPS), ("compute", STEPS), ("solve", 1), ('"<b>\\xff', 1)]:
        expect(name, Counter(rank for rank, *_ in events[name]), dict.fromkeys(range(4), each))
    expect("a queue's depth rises", any(it[2].counter_value for it in events["posted receives"]), True)
    print(f"{len(events['sent'])} sends, receives and arrows")


if __name__ == "__main__":
    main(*sys.argv[1:])
