/* What the tests share: assertions that print the library's message, and a pair of endpoints. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <weftline.h>

#define PATIENCE_MS 60000
#define MIB ((size_t)1 << 20)

#define REQUIRE(condition)                                                                     \
    do {                                                                                       \
        if (!(condition)) {                                                                    \
            fprintf(stderr, "%s:%d: not true: %s\n  last error: %s\n", __FILE__, __LINE__,     \
                    #condition, weftline_last_error());                                        \
            exit(1);                                                                           \
        }                                                                                      \
    } while (0)
#define OK(call) REQUIRE((call) == WEFTLINE_OK)
#define FAILS(call, status, words) REQUIRE((call) == (status) && strstr(weftline_last_error(), words))
#define OPTIONS(...) (&(weftline_options){.size = sizeof(weftline_options), __VA_ARGS__})

typedef struct {
    weftline_endpoint *a, *b;
    weftline_peer to_a, to_b;
} pair;

static inline weftline_peer introduce(weftline_endpoint *from, weftline_endpoint *to) {
    weftline_address address;
    weftline_peer peer;
    OK(weftline_own_address(to, &address));
    OK(weftline_peer_at(from, &address, &peer));
    return peer;
}

static inline weftline_endpoint *open_endpoint(void) {
    weftline_endpoint *endpoint;
    OK(weftline_open((const char *[]){"WEFTLINE_INTERFACES=lo", NULL}, &endpoint));
    OK(weftline_set_timeout(endpoint, PATIENCE_MS));
    return endpoint;
}

static inline void run(const char *name, void (*test)(pair *)) {
    pair p = {.a = open_endpoint(), .b = open_endpoint()};
    p.to_a = introduce(p.b, p.a);
    p.to_b = introduce(p.a, p.b);
    test(&p);
    OK(weftline_close(p.a));
    OK(weftline_close(p.b));
    printf("ok %s\n", name);
}
#define RUN(test) run(#test, test)

/* Bytes that differ with their place and with the seed. */
static inline unsigned char *pattern(size_t len, unsigned seed) {
    unsigned char *bytes = malloc(len + 1);
    REQUIRE(bytes);
    for (size_t i = 0; i < len; i++) bytes[i] = (unsigned char)((i % 251) * 7 + (i >> 12) + seed);
    return bytes;
}

static inline weftline_completion completed(weftline_endpoint *endpoint) {
    weftline_completion completion;
    OK(weftline_wait(endpoint, PATIENCE_MS, &completion));
    return completion;
}
