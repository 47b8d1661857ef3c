/* Two processes: the child greets the parent, then writes into its memory. */
#include <stdio.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>
#include <weftline.h>

enum { GREETING = 1, KEY = 2 };

static void check(weftline_status status) {
    if (status != WEFTLINE_OK) {
        fprintf(stderr, "%s: %s\n", weftline_strerror(status), weftline_last_error());
        exit(1);
    }
}

static void child(weftline_endpoint *endpoint, int from_parent) {
    weftline_address address;
    weftline_remote mailbox = {0};
    if (read(from_parent, &address, sizeof address) != sizeof address) exit(1);
    check(weftline_peer_at(endpoint, &address, &mailbox.peer));
    check(weftline_send(endpoint, mailbox.peer, GREETING, "hello", 6, NULL));

    check(weftline_recv(endpoint, mailbox.peer, KEY, &mailbox.key, sizeof mailbox.key, NULL, NULL));
    weftline_options notify = WEFTLINE_OPTIONS_INIT;
    notify.flags = WEFTLINE_WITH_DATA;
    check(weftline_put(endpoint, mailbox, "goodbye", 8, &notify));
}

static void parent(weftline_endpoint *endpoint, int to_child) {
    weftline_address address;
    check(weftline_own_address(endpoint, &address));
    if (write(to_child, &address, sizeof address) != sizeof address) exit(1);

    char text[64];
    weftline_envelope envelope;
    check(weftline_recv(endpoint, WEFTLINE_ANY_PEER, GREETING, text, sizeof text, NULL, &envelope));
    printf("peer %u sent \"%.*s\"\n", envelope.peer, (int)envelope.len, text);

    weftline_region *region;
    weftline_notification put;
    check(weftline_register(endpoint, text, sizeof text, WEFTLINE_WRITE, NULL, &region));
    uint64_t key = weftline_region_key(region);
    check(weftline_send(endpoint, envelope.peer, KEY, &key, sizeof key, NULL));
    check(weftline_wait_notification(endpoint, -1, &put));
    printf("peer %u wrote \"%.*s\"\n", put.peer, (int)put.len, text + put.offset);
    weftline_region_free(region);
}

int main(void) {
    int ends[2], status = 0;
    if (pipe(ends) != 0) return 1;
    pid_t pid = fork();
    if (pid < 0) return 1;

    weftline_endpoint *endpoint;
    check(weftline_open(NULL, &endpoint));
    if (pid == 0) {
        child(endpoint, ends[0]);
    } else {
        parent(endpoint, ends[1]);
        waitpid(pid, &status, 0);
    }
    check(weftline_close(endpoint));
    return status != 0;
}
