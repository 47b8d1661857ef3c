/* On Windows an endpoint's descriptor is a handle. */
#include <windows.h>

#include "check.h"

static void handle_is_signalled_by_a_message_and_not_before(pair *p) {
    int descriptor;
    OK(weftline_descriptor(p->b, &descriptor));
    HANDLE handle = LongToHandle(descriptor);
    for (uint64_t round = 0; round < 20; round++) {
        uint64_t got = 0;
        weftline_completion done;
        OK(weftline_recv(p->b, p->to_a, 1, &got, 8, OPTIONS(.flags = WEFTLINE_ASYNC), NULL));
        for (int tries = 0; !weftline_arm(p->b) || WaitForSingleObject(handle, 2) != WAIT_TIMEOUT; tries++) {
            REQUIRE(tries < 10000 && weftline_wait(p->b, 0, &done) == WEFTLINE_TIMED_OUT);
        }
        OK(weftline_send(p->a, p->to_b, 1, &round, 8, NULL));
        do {
            REQUIRE(WaitForSingleObject(handle, PATIENCE_MS) == WAIT_OBJECT_0);
            while (weftline_wait(p->b, 0, &done) != WEFTLINE_OK) {
                done.envelope.len = 0;
                if (weftline_arm(p->b)) break;
            }
        } while (done.envelope.len == 0);
        REQUIRE(done.status == WEFTLINE_OK && got == round);
    }
}

int main(void) {
    RUN(handle_is_signalled_by_a_message_and_not_before);
    return 0;
}
