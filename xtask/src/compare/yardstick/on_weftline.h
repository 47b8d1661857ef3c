// The yardstick's calls on Weftline's C API, as its manual gives them.
#include <weftline.h>

#include "calls.h"

#define OK(call) if ((call) != WEFTLINE_OK) require(0, weftline_last_error())

static weftline_endpoint *endpoint;
static weftline_group *group;
static weftline_peer peers[4];
static weftline_options later = WEFTLINE_OPTIONS_INIT;

static void join(const char *folder, int shared) {
    weftline_meeting *meeting;
    OK(weftline_open(NULL, &endpoint));
    OK(weftline_meeting_new(&(weftline_meeting_options){sizeof(weftline_meeting_options), rank, ranks, folder,
                                                        .key = folder, .key_len = strlen(folder)},
                            &meeting));
    OK(weftline_meeting_join(meeting, endpoint, &group));
    weftline_meeting_free(meeting);
    for (int peer = 0; peer < ranks; peer++) OK(weftline_group_peer(group, peer, &peers[peer]));
    later.flags = WEFTLINE_ASYNC;
}

static void leave(void) {
    weftline_group_free(group);
    OK(weftline_close(endpoint));
}

static inline void send_to(int peer, int tag, const void *bytes, int size) {
    OK(weftline_send(endpoint, peers[peer], tag, bytes, size, NULL));
}

static inline void receive_from(int peer, int tag, void *room, int size) {
    OK(weftline_recv(endpoint, peers[peer], tag, room, size, NULL, NULL));
}

static inline void post_send(int slot, int peer, int tag, const void *bytes, int size) {
    later.context = slot + 1;
    OK(weftline_send(endpoint, peers[peer], tag, bytes, size, &later));
}

static inline void post_receive(int slot, int peer, int tag, void *room, int size) {
    later.context = slot + 1;
    OK(weftline_recv(endpoint, peers[peer], tag, room, size, &later, NULL));
}

static inline void wait_for_all(int count) {
    weftline_completion done;
    for (int i = 0; i < count; i++) {
        OK(weftline_wait(endpoint, -1, &done));
        OK(done.status);
    }
}

#define HAS_COLLECTIVES

static inline void group_barrier(void) { OK(weftline_barrier(group)); }

static inline void group_broadcast(void *bytes, int size, int root) { OK(weftline_broadcast(group, bytes, size, root)); }

static inline void group_sum(const float *given, float *sums, int count) {
    OK(weftline_all_reduce(group, given, sums, count, WEFTLINE_FLOAT32, WEFTLINE_SUM));
}
