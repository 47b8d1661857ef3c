/* Callbacks, batches of records and markers, as a tool uses them. */
#include <weftline_trace.h>

#include "check.h"

typedef struct {
    char lines[8][160];
    size_t count;
    uint64_t id;
} heard;

static void hear(int phase, const weftline_trace_record *record, void *user) {
    heard *h = user;
    REQUIRE(h->count < 8 && record->size == sizeof *record);
    char *line = h->lines[h->count++];
    *line = phase == WEFTLINE_TRACE_ENTER ? '>' : '<';
    REQUIRE(weftline_trace_format(record, line + 1, 159) == strlen(line + 1));
    char cut[4];
    REQUIRE(weftline_trace_format(record, cut, sizeof cut) == weftline_trace_format(record, NULL, 0));
    REQUIRE(strlen(cut) == 3 && !strncmp(cut, line + 1, 3));
    weftline_trace_current_id(&h->id);
}

static void callbacks_print_their_arguments_and_can_be_switched(pair *p) {
    heard h = {.count = 0};
    weftline_trace_tool *tool;
    OK(weftline_trace_subscribe(WEFTLINE_TRACE_BIT(WEFTLINE_TRACE_OP_START_SEND), hear, &h, &tool));
    weftline_trace_push_id(77);
    OK(weftline_send(p->a, p->to_b, 7, "hello", 5, NULL));
    REQUIRE(weftline_trace_pop_id(NULL) && !weftline_trace_pop_id(NULL) && h.id == 77);
    weftline_trace_mark("unheard");
    OK(weftline_trace_select(tool, WEFTLINE_TRACE_MARKER));
    OK(weftline_send(p->a, p->to_b, 8, "", 0, NULL));
    weftline_trace_mark("<b>\xff\n");
    weftline_trace_tool_free(tool);
    weftline_trace_mark("unheard");

    REQUIRE(h.count == 3 && !strncmp(h.lines[0], ">start_send(", 12) && !strncmp(h.lines[1], "<start_send(", 12));
    REQUIRE(strstr(h.lines[1], "peer=0, tag=7, bytes=5, error=none)"));
    REQUIRE(!strcmp(h.lines[2], ">mark(\"<b>\\xff\\n\")"));
}

/* A send may also wait, which is a further call under the same pushed id. */
static void keep_first(const weftline_trace_record *const *records, size_t count, void *user) {
    for (size_t i = 0; i < count; i++) {
        weftline_trace_record *kept = (weftline_trace_record *)user + records[i]->op;
        if (!kept->size) *kept = *records[i];
    }
}

static void records_tie_calls_to_their_work(pair *p) {
    weftline_trace_record first[64] = {{.size = 0}};
    weftline_trace_tool *tool;
    char room[8];
    OK(weftline_trace_collect(WEFTLINE_TRACE_ALL, keep_first, first, &tool));
    uint64_t range = weftline_trace_start_range("free");
    REQUIRE(weftline_trace_push_range("outer") == 0 && weftline_trace_push_range(NULL) == 1);
    weftline_trace_push_id(5);
    OK(weftline_send(p->a, p->to_b, 9, "hello", 5, NULL));
    weftline_trace_pop_id(NULL);
    OK(weftline_recv(p->b, p->to_a, 9, room, sizeof room, NULL, NULL));
    REQUIRE(weftline_trace_pop_range() == 1 && weftline_trace_pop_range() == 0 && weftline_trace_pop_range() == -1);
    weftline_trace_stop_range(range);
    weftline_trace_tool_free(tool);

    const weftline_trace_record *call = &first[WEFTLINE_TRACE_OP_START_SEND], *sent = &first[WEFTLINE_TRACE_OP_SENT];
    REQUIRE(call->correlation && call->correlation == sent->correlation && call->begin_ns < call->end_ns);
    REQUIRE(first[WEFTLINE_TRACE_OP_EXTERNAL].correlation == call->correlation);
    REQUIRE(first[WEFTLINE_TRACE_OP_EXTERNAL].values[0] == 5 && first[WEFTLINE_TRACE_OP_STOP].values[0] == range);
    REQUIRE(!strcmp(weftline_trace_arg_name(WEFTLINE_TRACE_OP_RECEIVED, 5), "tag"));
    REQUIRE(first[WEFTLINE_TRACE_OP_RECEIVED].values[5] == 9 && weftline_trace_dropped() == 0);
}

int main(void) {
    RUN(callbacks_print_their_arguments_and_can_be_switched);
    RUN(records_tie_calls_to_their_work);

    weftline_trace_ops ops;
    weftline_trace_tool *tool;
    OK(weftline_trace_parse_ops("API, -poll", &ops));
    REQUIRE(ops == (WEFTLINE_TRACE_API & ~WEFTLINE_TRACE_BIT(WEFTLINE_TRACE_OP_POLL)));
    FAILS(weftline_trace_parse_ops("sned", &ops), WEFTLINE_INVALID, "\"sned\" is not");
    FAILS(weftline_trace_collect(ops, NULL, NULL, &tool), WEFTLINE_INVALID, "`consumer` is null");
    REQUIRE(!strcmp(weftline_trace_op_name(WEFTLINE_TRACE_OP_START_SEND), "start_send"));
    REQUIRE(!weftline_trace_op_name(256 + 7) && !weftline_trace_arg_name(WEFTLINE_TRACE_OP_MARK, 0));
    return 0;
}
