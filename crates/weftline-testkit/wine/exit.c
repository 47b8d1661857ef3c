/* Sends that have completed arrive, though their process returns from `main` with its endpoint open. */
#include <process.h>

#include "check.h"

enum { SENDS = 2000 };

int main(int argc, char **argv) {
    weftline_endpoint *endpoint = open_endpoint();
    weftline_address address;
    if (argc > 1) {
        weftline_peer parent;
        OK(weftline_address_parse(argv[1], &address));
        OK(weftline_peer_at(endpoint, &address, &parent));
        for (uint64_t number = 0; number < SENDS; number++) OK(weftline_send(endpoint, parent, 1, &number, 8, NULL));
        return 0;
    }
    char text[512];
    OK(weftline_own_address(endpoint, &address));
    OK(weftline_address_format(&address, text, sizeof text));
    REQUIRE(_spawnl(_P_WAIT, argv[0], "child", text, NULL) == 0);
    for (uint64_t number = 0, got; number < SENDS; number++) {
        OK(weftline_recv(endpoint, WEFTLINE_ANY_PEER, 1, &got, 8, NULL, NULL));
        REQUIRE(got == number);
    }
    OK(weftline_close(endpoint));
    return 0;
}
